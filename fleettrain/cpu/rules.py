"""When our kernels take the place of Paddle's, and at which precision."""

import os
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from types import SimpleNamespace

import paddle
from paddle import Tensor, nn

from fleettrain.compat.kernels import has_hooks, is_traced
from fleettrain.cpu import library, tuning
from fleettrain.errors import ConfigError
from fleettrain.utils.patching import patched


class _Thread(threading.local):
    def __init__(self) -> None:
        self.now = SimpleNamespace(lowered=())


_thread = _Thread()


def usable() -> bool:
    """Whether this process may run our kernels at all."""
    compiles = os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
    return tuning.enabled() and compiles and library.available()


@paddle.jit.not_to_static
def applies(*tensors: Tensor | None) -> bool:
    """Whether our kernels may run now on `tensors`: float32, on the CPU, not empty, not traced.

    The tensors need not be contiguous, so take `contiguous(tensor)` before reading its memory.
    """
    if is_traced() or not usable():
        return False
    return all(
        isinstance(tensor, Tensor)
        and tensor.dtype == paddle.float32
        and tensor.place.is_cpu_place()
        and tensor.is_dense()
        and 0 not in tensor.shape
        for tensor in tensors
        if tensor is not None
    )


def contiguous(tensor: Tensor) -> Tensor:
    """`tensor`, or a row-major copy of a view. `Tensor.contiguous` changes the view itself."""
    return tensor if tensor.is_contiguous() else paddle.scale(tensor)


def is_stock(layer: nn.Layer, kind: type) -> bool:
    """Whether `layer` is just a `kind`, with no hook or patch that a fused kernel would skip."""
    return type(layer) is kind and not has_hooks(layer)


def lowered() -> Collection[str]:
    """The operations that now run in bfloat16, of "conv2d" and "matmul"."""
    return _thread.now.lowered


def precision(operation: str) -> str:
    """The type for the operands of "conv2d" or "matmul". Ask in the forward pass, and keep it."""
    return "bfloat16" if operation in _thread.now.lowered else "float32"


def lowering(operations: Collection[str]) -> AbstractContextManager[None]:
    """Set `lowered` for this thread, for the length of the block."""
    return patched(_thread.now, "lowered", operations)


def refuse_second_derivative(what: str) -> None:
    """Call this first in a `PyLayer.backward`, where `create_graph=True` leaves gradients on."""
    if paddle.is_grad_enabled():
        raise ConfigError(
            f"fleettrain's CPU kernel for {what} has no second derivative, which "
            "create_graph=True asks for. Set FLEETTRAIN_TUNE=0 to run on Paddle's own kernels"
        )
