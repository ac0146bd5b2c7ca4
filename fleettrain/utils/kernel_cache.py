"""Where compiled kernels are kept. Importing this does not load numba."""

import contextlib
import functools
import os
import stat
import zlib
from pathlib import Path


def cache_folder(sources: Path) -> Path | None:
    """A folder for the kernels of `sources` that this user alone can write, if there is one."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"fleettrain-{os.geteuid()}-{zlib.crc32(bytes(sources)):08x}"
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    parents = [chosen, sources / "__pycache__", os.path.join(home, "numba")]
    for parent in filter(None, parents):
        if str(parent).startswith("~"):  # a user without a home
            continue
        with contextlib.suppress(OSError):
            folder = Path(os.path.realpath(parent), name)
            if make_private(folder) and os.access(folder, os.W_OK):
                return folder
    return None


def make_private(folder: Path) -> bool:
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
def checksum(sources: Path) -> str:
    """A short text that changes with any Python file in the folder."""
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, sorted(sources.glob('*.py'))))):08x}"
