"""The one way in which kernels are compiled by numba, and cached. Importing this loads numba.

numba's own `cache=True` fails where nothing is writable, misses changes to the helpers in other
files, and unpickles what it finds in a folder, whoever can write there.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, registry
from numba.core.runtime import rtsys

from fleettrain.utils.kernel_cache import cache_folder, checksum, make_private


class _Kernel(registry.CPUDispatcher):
    """A signal's handler may run while numba makes a tuple of arrays, which garbles its error."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*arguments, **keywords)
        except SystemError as error:
            raised: BaseException = error
            while isinstance(raised, SystemError) and raised.__cause__:
                raised = raised.__cause__
        raise raised


def jit(*types: Any, uses: Path | None = None, **options: Any) -> Callable[..., Any]:
    """Make a decorator that compiles a kernel, which runs without the GIL and is cached if it can.

    With the `types` of its arguments the kernel is compiled at once, and takes no others. Without
    them it is compiled at each call with new types. `options` are those of `numba.njit`. The cache
    lasts until a Python file changes in the kernel's folder, or in the folder `uses`.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(function, nogil=True, **options)
        if numba.config.DISABLE_JIT:
            return kernel
        kernel.__class__ = _Kernel
        source = Path(function.__code__.co_filename).absolute()
        if source.is_file() and (folder := cache_folder(source.parent)):
            version = checksum(source.parent) + (checksum(uses) if uses else "")
            kernel._cache = _cache(function, folder, version)
        if types:
            kernel.compile(types)
            kernel.disable_compile()
        return kernel

    return decorate


#: For the small functions that kernels call. They become part of the kernel, and of its cache.
inline = numba.njit(inline="always")


def _cache(function: Callable[..., Any], folder: Path, version: str) -> Any:
    class Locator(caching.InTreeCacheLocator):
        def get_cache_path(self) -> str:
            return str(folder)

        def get_disambiguator(self) -> str:
            return f"{super().get_disambiguator()}-{version}"

        def ensure_cache_path(self) -> None:
            """Made already. numba would make it again, open to others, if it were removed."""

    class Files(caching.CompileResultCacheImpl):
        _locator_classes = [Locator]

    class Cache(caching.FunctionCache):
        _impl_class = Files

        def load_overload(self, types: Any, context: Any) -> Any:
            # numba would first load its whole compiler, in 0.4 s. A kernel needs only the runtime.
            rtsys.initialize(context)
            try:
                return self._load_overload(types, context) if make_private(folder) else None
            except Exception:  # a file that was cut short, as by a power cut
                with contextlib.suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            with contextlib.suppress(Exception):  # as on a full disk
                if make_private(folder):
                    super().save_overload(*arguments)

    # With NUMBA_CACHE_LOCATOR_CLASSES numba chooses the folder itself, or finds none.
    with contextlib.suppress(RuntimeError):
        if (cache := Cache(function)).cache_path == str(folder):
            return cache
    return caching.NullCache()
