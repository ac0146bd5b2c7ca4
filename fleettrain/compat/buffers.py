"""The memory behind a layer's tensors, which Paddle has no public way to test or to replace."""

import numpy as np
from paddle import Tensor

from fleettrain.compat.tensors import assign, blank


def has_memory(tensor: Tensor) -> bool:
    """False for a buffer that a kernel has yet to fill, such as the dropout state of an RNN."""
    return tensor._is_initialized()


def replace(tensor: Tensor, value: np.ndarray) -> None:
    """Give `tensor` new memory that holds `value`, and leave its old memory as it is."""
    fresh = tensor.detach().clone()  # named, as `get_tensor` does not keep its owner alive
    assign(fresh, value)
    tensor.get_tensor()._share_data_with(fresh.get_tensor())


def values_of(gradient: Tensor) -> Tensor:
    """A dense tensor over the memory of `gradient`. A row-sparse one cannot be changed in place."""
    if not gradient.is_selected_rows():
        return gradient
    values = blank()
    values.get_tensor()._share_data_with(gradient.get_selected_rows().get_tensor())
    return values
