"""What a kernel of our own needs from Paddle: its oneDNN, bare memory, and whether it is traced."""

import ctypes
import os
from collections.abc import Sequence

import paddle
from paddle.base.dygraph import base

_CPU = paddle.CPUPlace()
_DTYPES = {"float32": paddle.float32, "bfloat16": paddle.bfloat16, "uint8": paddle.uint8}
_simulated = getattr(base, "in_sot_simulation_mode", bool)  # Paddle 3 traces bytecode


def bundled_onednn() -> ctypes.CDLL | None:
    """The oneDNN that Paddle has loaded. Only its builds for Linux on x86 have one."""
    try:
        return ctypes.CDLL("libdnnl.so.3", os.RTLD_NOLOAD)
    except OSError:
        return None


def empty(shape: Sequence[int], dtype: str = "float32") -> paddle.Tensor:
    """A CPU tensor of whatever its memory held. `paddle.empty` takes many times as long."""
    return paddle._C_ops.empty(shape, _DTYPES[dtype], _CPU)


def is_traced() -> bool:
    """Whether the calling code is being turned into a graph."""
    return not paddle.in_dynamic_mode() or base.in_to_static_mode() or _simulated()


def has_hooks(layer: paddle.nn.Layer) -> bool:
    """Whether calling `layer` does anything besides its class's `forward`."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks) or "forward" in vars(layer)
