"""The one way in which kernels are compiled by numba, and cached. Importing this loads numba.

numba's own `cache=True` fails where nothing is writable, misses changes to the helpers in other
files, and unpickles what it finds in a folder, whoever can write there.
"""

import contextlib
import functools
import os
import stat
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, registry
from numba.core.runtime import rtsys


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
            version = _checksum(source.parent) + (_checksum(uses) if uses else "")
            kernel._cache = _cache(function, folder, version)
        if types:
            kernel.compile(types)
            kernel.disable_compile()
        return kernel

    return decorate


#: For the small functions that kernels call. They become part of the kernel, and of its cache.
inline = numba.njit(inline="always")


def cache_folder(sources: Path) -> Path | None:
    """A folder for the kernels of `sources` that this user alone can write, if there is one."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"fleettrain-{os.geteuid()}-{zlib.crc32(bytes(sources)):08x}"
    parents = [numba.config.CACHE_DIR, sources / "__pycache__", os.path.join(home, "numba")]
    for parent in filter(None, parents):
        if str(parent).startswith("~"):  # a user without a home
            continue
        with contextlib.suppress(OSError):
            folder = Path(os.path.realpath(parent), name)
            if _make_private(folder) and os.access(folder, os.W_OK):
                return folder
    return None


def _make_private(folder: Path) -> bool:
    """Make `folder`. False if another user could write in it, or put another in its place."""
    hidden = False  # whether a folder above keeps everyone else out
    for path in [*reversed(folder.parents), folder]:
        if not os.path.lexists(path):
            path.mkdir(0o700 if path == folder else 0o755, exist_ok=True)
        found = path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid not in (0, os.geteuid()):
            return False
        if found.st_mode & 0o022 and not (hidden or found.st_mode & stat.S_ISVTX):
            return False
        hidden = hidden or not found.st_mode & 0o077
    return not found.st_mode & 0o077


@functools.cache
def _checksum(sources: Path) -> str:
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, sorted(sources.glob('*.py'))))):08x}"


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
                return self._load_overload(types, context) if _make_private(folder) else None
            except Exception:  # a file that was cut short, as by a power cut
                with contextlib.suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            with contextlib.suppress(Exception):  # as on a full disk
                if _make_private(folder):
                    super().save_overload(*arguments)

    # With NUMBA_CACHE_LOCATOR_CLASSES numba chooses the folder itself, or finds none.
    with contextlib.suppress(RuntimeError):
        if (cache := Cache(function)).cache_path == str(folder):
            return cache
    return caching.NullCache()
