"""What a kernel of our own needs from Paddle: its oneDNN, bare memory, and whether it is traced."""

import ctypes
import functools
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.base.dygraph import base
from paddle.jit.sot import psdb

_CPU = paddle.CPUPlace()
_DTYPES = {"float32": paddle.float32, "bfloat16": paddle.bfloat16, "uint8": paddle.uint8}


def bundled_onednn() -> ctypes.CDLL | None:
    """The oneDNN that Paddle has loaded. Only its builds for Linux on x86 have one."""
    try:
        return ctypes.CDLL("libdnnl.so.3", os.RTLD_NOLOAD)
    except OSError:
        return None


def empty(shape: Sequence[int], dtype: str = "float32") -> paddle.Tensor:
    """A CPU tensor of whatever its memory held. `paddle.empty` takes many times as long."""
    return paddle._C_ops.empty(shape, _DTYPES[dtype], _CPU)


def shrunk(tensor: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    """Give a tensor from `empty` another shape, of no more values, in the same memory."""
    tensor.get_tensor()._set_dims(shape)
    return tensor


@functools.cache
def bundled_sgemm() -> Any:
    """`cblas_sgemm` of the MKL that Paddle loads when it needs it. None for a build without."""
    path = os.path.join(os.path.dirname(paddle.__file__), "libs", "libmklml_intel.so")
    if not os.path.exists(path):
        return None
    sgemm = ctypes.CDLL(path).cblas_sgemm
    size, matrix = ctypes.c_int, (ctypes.c_void_p, ctypes.c_int)
    sgemm.argtypes = [*[size] * 6, ctypes.c_float, *matrix, *matrix, ctypes.c_float, *matrix]
    return sgemm


def array_over(tensor: paddle.Tensor) -> np.ndarray:
    """The memory of a contiguous float32 CPU tensor, to read and to write."""
    layout = {"shape": tuple(tensor.shape), "typestr": "f4", "data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=tensor))


def is_traced() -> bool:
    """Whether the calling code is being turned into a graph, from its source or its bytecode."""
    return psdb.in_sot() or not paddle.in_dynamic_mode() or base.in_to_static_mode()


def has_hooks(layer: paddle.nn.Layer) -> bool:
    """Whether calling `layer` does anything besides its class's `forward`."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks) or "forward" in vars(layer)


def epsilon_of(norm: paddle.nn.Layer) -> float:
    """What a normalisation layer adds to the variance."""
    return norm._epsilon
