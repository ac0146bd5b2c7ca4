import json
import os
import subprocess
import sys

import pytest

from fleettrain.cpu.tuning import mkl_cpu_type

PROBE = """
import ctypes, json, os, paddle
before = dict(os.environ)
from fleettrain import Trainer
from fleettrain.cpu import tuning
from fleettrain.cpu.cores import own_cores
untouched = before == dict(os.environ)
Trainer(paddle.nn.Linear(1, 1))
print(json.dumps([untouched, tuning.tune(), own_cores(), os.getenv("MKL_DEBUG_CPU_TYPE")]))
"""


def probe(**variables):
    own = ("FLEETTRAIN", "OMP_", "MKL_", "MALLOC", "CUSTOM_DEVICE_ROOT")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROBE], env={**clean, **variables}, timeout=120
    )
    return json.loads(output)


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("AuthenticAMD fma avx2 avx512f avx512cd avx512bw avx512dq avx512vl", "7"),
        ("AuthenticAMD fma avx2 avx512f", "5"),
        ("AuthenticAMD avx", None),
        ("GenuineIntel fma avx2 avx512f avx512cd avx512bw avx512dq avx512vl", None),
    ],
)
def test_the_mkl_setting_needs_an_amd_cpu_with_those_instructions(cpuinfo, expected):
    assert mkl_cpu_type(cpuinfo) == expected


def test_the_trainer_tunes_and_the_import_does_not():
    untouched, description, cores, cpu_type = probe()
    assert untouched
    assert description.startswith(f"{cores} thread") and "allocator" in description
    with open("/proc/cpuinfo") as file:
        assert cpu_type == mkl_cpu_type(file.read())


def test_the_users_settings_win():
    _, description, _, cpu_type = probe(
        OMP_NUM_THREADS="1", MKL_DEBUG_CPU_TYPE="0", MALLOC_TRIM_THRESHOLD_="1000000"
    )
    assert (description, cpu_type) == ("1 thread, MKL_DEBUG_CPU_TYPE=0", "0")


def test_one_switch_turns_it_off():
    _, description, _, cpu_type = probe(FLEETTRAIN_TUNE="0")
    assert (description, cpu_type) == ("tuning off", None)
