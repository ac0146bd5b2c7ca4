"""The host's copies of ids, masks and labels that were uploaded, so that reading them is free."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from fleettrain.utils.patching import patched

# By the tensor's id: what watches its life, its version and address, and the array.
_COPIES: dict[int, tuple[Any, tuple[int, int], np.ndarray]] = {}
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16, paddle.float64)


def remember(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Within `keeping`: `tensor` is a copy of `array`, which holds integers or booleans."""
    key = id(tensor)
    _COPIES[key] = weakref.ref(tensor, lambda _: _COPIES.pop(key, None)), _mark(tensor), array


def find(tensor: paddle.Tensor) -> np.ndarray | None:
    """The array that `tensor` was made from, unless the tensor has been written to since."""
    entry = _COPIES.get(id(tensor))
    return entry[2] if entry and entry[0]() is tensor and entry[1] == _mark(tensor) else None


def _mark(tensor: paddle.Tensor) -> tuple[int, int]:
    return tensor.inplace_version, tensor.data_ptr()


@contextmanager
def keeping() -> Iterator[None]:
    """Watch the two ways of writing to a tensor that leave its version as it is."""
    with (
        patched(paddle.Tensor, "copy_", _forgetting(paddle.Tensor.copy_)),
        patched(paddle.Tensor, "set_value", _forgetting(paddle.Tensor.set_value)),
    ):
        try:
            yield
        finally:
            _COPIES.clear()


def _forgetting(write: Callable[..., Any]) -> Callable[..., Any]:
    def method(tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.dtype not in _FLOATS:
            _COPIES.clear()  # all, as it may be a view of any
        return write(tensor, *args, **kwargs)

    return method
