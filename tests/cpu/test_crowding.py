import ctypes
import os
from types import SimpleNamespace

import pytest

from fleettrain.cpu import crowding


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only MKL brings Intel's OpenMP")
def test_idle_threads_sleep_while_others_take_the_cores_that_they_need(monkeypatch):
    machine = SimpleNamespace(now=0.0, others=0.0)
    monkeypatch.setattr(crowding, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(crowding, "_others_seconds", lambda cores: machine.others)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    watch, openmp, spinning = crowding.Crowding(threads=2), ctypes.CDLL("libiomp5.so"), []
    for load in (0, 1, 2, 2, 0):  # one core is spare
        machine.now, machine.others = machine.now + 1, machine.others + load
        watch.check()
        spinning.append(openmp.kmp_get_blocktime() > 0)
    assert spinning == [True, True, False, False, True]
