"""Running the kernels of `cpu/kernels/` on Paddle's own OpenMP threads.

Threads of numba's would compete with those, which spin while they wait. And numba takes 0.4 s to
load a kernel from its cache, which is more than a small model gains. So what is cached here is
the machine code, and numba is imported only to compile.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import struct
import tempfile
import threading
import zlib
from pathlib import Path
from typing import Any

from fleettrain.compat.threads import openmp
from fleettrain.utils.kernel_cache import cache_folder, checksum

_SOURCES = Path(__file__).with_name("kernels")
_FEW_LIGHT_TASKS = 64
_loading = threading.Lock()


class Kernel:
    """The function `name` of a module in `cpu/kernels/`, which is loaded at its first call.

    With `constants`, that function takes them and returns the kernel. A `light` one has tasks of
    some microseconds, a few of which are not worth waking threads that sleep beside other work.
    """

    def __init__(self, module: str, name: str, *constants: int | str, light: bool = False) -> None:
        self._few = _FEW_LIGHT_TASKS if light else 0
        self._module, self._name, self._constants = module, name, constants

    def __call__(self, tasks: int, *arguments: float) -> None:
        """Run the tasks numbered from 0, on at most `thread_count()` threads."""
        layout, entry, _ = self._loaded
        shared = ctypes.create_string_buffer(layout.size)
        layout.pack_into(shared, 0, 0, 0, tasks, *arguments)
        if tasks == 1 or (tasks <= self._few and not openmp().kmp_get_blocktime()):
            entry(shared)
        else:
            openmp().GOMP_parallel(entry, shared, 0, 0)

    @functools.cached_property
    def _loaded(self) -> tuple[struct.Struct, Any, Any]:
        from llvmlite import binding as llvm

        with _loading:
            layout, symbol, code = self._cached().split(b"\n", 2)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(symbol.decode())
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        return struct.Struct(b"qqq" + layout), entry, engine  # which owns the code

    def _cached(self) -> bytes:
        if not (folder := cache_folder(_SOURCES)):
            return self._compiled()
        name = "-".join(map(str, [self._module, self._name, *self._constants, _version()]))
        path = folder / f"{name}.o"
        with contextlib.suppress(OSError):
            if (found := path.read_bytes())[:8] == _crc(found[8:]):
                return found[8:]
        code = self._compiled()
        with contextlib.suppress(OSError):  # as on a full disk
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(_crc(code) + code)
            os.replace(file.name, path)
        return code

    def _compiled(self) -> bytes:
        from llvmlite import binding as llvm

        from fleettrain.cpu.kernels.compiler import translated

        module = importlib.import_module(f"fleettrain.cpu.kernels.{self._module}")
        found = getattr(module, self._name)
        layout, symbol, text = translated(found(*self._constants) if self._constants else found)
        return f"{layout}\n{symbol}\n".encode() + _machine().emit_object(llvm.parse_assembly(text))


def _crc(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


@functools.cache
def _cpu() -> tuple[str, str]:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> Any:
    from llvmlite import binding as llvm

    name, features = _cpu()
    return llvm.Target.from_default_triple().create_target_machine(name, features, opt=3, jit=True)


def _version() -> str:
    """What the machine code depends on. Hosts that share a folder may have different CPUs."""
    import llvmlite

    return checksum(_SOURCES) + _crc(repr((llvmlite.__version__, _cpu())).encode()).decode()


def thread_count() -> int:
    """A kernel's `thread` is below this."""
    return openmp().omp_get_max_threads()
