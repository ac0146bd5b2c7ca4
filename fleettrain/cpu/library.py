"""oneDNN's C interface, which is the same in 3.2 (Paddle 2.6) and 3.6 (Paddle 3.3)."""

import ctypes
import functools
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from fleettrain.compat.kernels import bundled_onednn, bundled_sgemm

UNIMPLEMENTED = 3
_OUT_OF_MEMORY = 1
# Each instruction set has the bits of those that it includes.
_AVX2, _AVX512, _AVX512_BF16 = 0x7, 0x27, 0xE7


@functools.cache
def dll() -> Any:
    """The library, or None. Give it every pointer as a `c_void_p`: a bare int is cut to 32 bits."""
    if library := bundled_onednn():
        library.dnnl_primitive_desc_query_md.restype = c_void_p
        library.dnnl_memory_desc_get_size.restype = c_size_t
        library.dnnl_memory_set_data_handle.argtypes = [c_void_p, c_void_p]
    return library


def _has(instructions: int) -> bool:
    return bool(dll()) and dll().dnnl_get_effective_cpu_isa() & instructions == instructions


@functools.cache
def available() -> bool:
    """Whether Paddle came with oneDNN and MKL, and this CPU has AVX2."""
    return _has(_AVX2) and bundled_sgemm() is not None


def has_avx512() -> bool:
    """Whether oneDNN uses AVX-512 here."""
    return _has(_AVX512)


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 itself, and `ONEDNN_MAX_CPU_ISA` allows that."""
    return _has(_AVX512_BF16)


def check(status: int, name: str) -> None:
    """Raise unless the function `name` has succeeded."""
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"oneDNN ran out of memory in {name}. Use a smaller batch")
    if status:
        raise RuntimeError(
            f"oneDNN failed in {name} with status {status}. Set FLEETTRAIN_TUNE=0 to run on "
            "Paddle's own kernels, and please report this"
        )


def call(name: str, *args: Any) -> None:
    """Call `dnnl_<name>`."""
    check(getattr(dll(), f"dnnl_{name}")(*args), name)


class Handle(ctypes.c_void_p):
    """An object of oneDNN's, such as a "memory_desc", which is destroyed with this pointer."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._destroy = getattr(dll(), f"dnnl_{kind}_destroy")

    def __del__(self) -> None:
        if self.value:
            self._destroy(self)


def create(kind: str, *args: Any, by: str = "create") -> Handle:
    """The object that `dnnl_<kind>_<by>` makes."""
    handle = Handle(kind)
    call(f"{kind}_{by}", byref(handle), *args)
    return handle


@functools.cache
def engine_and_stream() -> tuple[c_void_p, c_void_p]:
    """The CPU, and the queue that runs each primitive at once. They last as long as the process."""
    engine, stream = c_void_p(), c_void_p()
    call("engine_create", byref(engine), 1, c_size_t(0))
    call("stream_create", byref(stream), engine, 1)
    return engine, stream
