"""Process settings that make Paddle fast on a CPU. A user's own setting always wins."""

import ctypes
import functools
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from fleettrain.compat.threads import set_threads
from fleettrain.cpu.cores import own_cores
from fleettrain.cpu.crowding import Crowding

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MALLOC_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
_MKL_VARIABLES = ("MKL_DEBUG_CPU_TYPE", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS")
_WAIT_VARIABLES = ("KMP_BLOCKTIME", "KMP_LIBRARY", "OMP_WAIT_POLICY")
_AVX512 = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}


def enabled() -> bool:
    return os.environ.get("FLEETTRAIN_TUNE") != "0"


def mkl_cpu_type(cpuinfo: str) -> str | None:
    """The code path for Paddle's MKL, which otherwise takes a slow one on AMD.

    The setting forces those instructions, so the CPU must have them.
    """
    words = set(cpuinfo.split())
    if "AuthenticAMD" not in words or not {"avx2", "fma"} <= words:
        return None
    return "7" if words >= _AVX512 else "5"


def _user_asked_for_one_thread() -> bool:
    """Importing Paddle sets OMP_NUM_THREADS=1, in a launcher too, so look at how we were started.

    The import also sets CUSTOM_DEVICE_ROOT, which marks an environment that came through Paddle.
    """
    with suppress(psutil.Error):
        process: psutil.Process | None = psutil.Process()
        while process:
            variables = process.environ()
            if "CUSTOM_DEVICE_ROOT" not in variables:
                return "OMP_NUM_THREADS" in variables
            process = process.parent()
    return False


def threads() -> int:
    for name in ("FLEETTRAIN_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(name, "").partition(",")[0]
        if value and (name != "OMP_NUM_THREADS" or value != "1" or _user_asked_for_one_thread()):
            return int(value)
    return own_cores()


@functools.cache
def tune() -> str:
    """Apply the settings, once, and return what is in force."""
    from fleettrain.compat.flags import quicken_get_flags  # imports Paddle

    if not enabled():
        return "tuning off"
    count = threads()
    set_threads(count)
    quicken_get_flags()
    done = [f"{count} thread{'s' * (count > 1)}"]
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and not any(name in os.environ for name in _MKL_VARIABLES):
        with cpuinfo.open() as file:
            if cpu_type := mkl_cpu_type(file.read(8192)):
                os.environ["MKL_DEBUG_CPU_TYPE"] = cpu_type  # MKL reads it at the first matmul
    done += [f"{name}={os.environ[name]}" for name in _MKL_VARIABLES if name in os.environ]
    if platform.libc_ver()[0] == "glibc" and not any(n in os.environ for n in _MALLOC_VARIABLES):
        # By default every large tensor is mapped afresh, and its pages are faulted in each step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        for size in (2**25, 2**28):  # glibc before 2.35 refuses the second
            libc.mallopt(_M_MMAP_THRESHOLD, size)
        done.append("allocator keeps freed memory")
    return ", ".join(done)


def follow_load() -> None:
    """Call this for each batch on the CPU, so that idle threads give way to other work."""
    if crowding := _crowding():
        crowding.check()


@functools.cache
def _crowding() -> Crowding | None:
    ours = enabled() and not any(name in os.environ for name in _WAIT_VARIABLES)
    return Crowding(threads()) if ours and threads() > 1 else None
