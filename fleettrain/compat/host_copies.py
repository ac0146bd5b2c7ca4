"""The host's copies of ids, masks and labels that were uploaded, so that reading them is free."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

# By the tensor's id: what watches its life, its version and address, and the array.
_COPIES: dict[int, tuple[Any, tuple[int, int], np.ndarray]] = {}
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16, paddle.float64)


def remember(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Note that `tensor` is a copy of `array`, which holds integers or booleans."""
    _watch_writes()
    key = id(tensor)
    _COPIES[key] = weakref.ref(tensor, lambda _: _COPIES.pop(key, None)), _mark(tensor), array


def find(tensor: paddle.Tensor) -> np.ndarray | None:
    """The array that `tensor` was made from, unless the tensor has been written to since."""
    entry = _COPIES.get(id(tensor))
    return entry[2] if entry and entry[0]() is tensor and entry[1] == _mark(tensor) else None


def _mark(tensor: paddle.Tensor) -> tuple[int, int]:
    return tensor.inplace_version, tensor.data_ptr()


@functools.cache
def _watch_writes() -> None:
    """These two leave a tensor's version as it is. For good, as a batch may outlive its feed."""
    for name in ("copy_", "set_value"):
        setattr(paddle.Tensor, name, _forgetting(getattr(paddle.Tensor, name)))


def _forgetting(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def method(tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.dtype not in _FLOATS:
            _COPIES.clear()  # all, as it may be a view of any
        return write(tensor, *args, **kwargs)

    return method
