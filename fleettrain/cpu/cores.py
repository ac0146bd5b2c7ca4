"""How many cores this process may use."""

import math
import os
from pathlib import Path

from fleettrain.distributed.environment import detect_role

_CGROUP = Path("/sys/fs/cgroup")


def _quota() -> float:
    """A container's CPU limit, which the affinity mask does not show."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (_CGROUP / files[0]).exists():
            quota, period = " ".join((_CGROUP / name).read_text() for name in files).split()
            if quota.isdigit():
                return int(quota) / int(period)
    return math.inf


def own_cores() -> int:
    """This process's share of the cores, when the job's processes on this host split them."""
    host = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    role = detect_role()
    if role.cores:  # the scheduler has made the split already
        return min(allowed, role.cores)
    return max(1, int(min(allowed, _quota()) // role.local_size))
