"""The cache of machine code."""

import subprocess
import sys

import numpy as np
import pytest

from fleettrain.cpu import kernel, rules

pytestmark = pytest.mark.skipif(not rules.usable(), reason="needs the oneDNN of Linux on x86")


def squares():
    values, sums = np.arange(6, dtype=np.float32), np.zeros(3, np.float32)
    tables = np.array([[0, 0, 2], [0, 2, 2], [0, 4, 2]]), np.array([values.ctypes.data]), sums
    kernel.Kernel("update", "squares")(3, *(each.ctypes.data for each in tables))
    return sums.tolist()


def test_code_is_compiled_again_only_if_it_is_damaged_or_for_another_cpu(tmp_path, monkeypatch):
    code, compiled = kernel.Kernel("update", "squares")._cached(), []
    monkeypatch.setattr(kernel.Kernel, "_compiled", lambda _: compiled.append(1) or code)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert squares() == squares() == [1, 13, 41] and len(compiled) == 1
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(path.read_bytes()[:-9])
    assert squares() == squares() == [1, 13, 41] and len(compiled) == 2
    name, features = kernel._cpu()
    monkeypatch.setattr(kernel, "_cpu", lambda: (name, features + ",+sse2"))
    assert squares() == [1, 13, 41] and len(compiled) == 3
    monkeypatch.setattr(kernel, "cache_folder", lambda _: None)
    assert squares() == [1, 13, 41] and len(compiled) == 4


def test_a_warm_start_does_not_load_numba():
    names = ["activation.forward", "layer_norm.backward", "attention.attend", "update.adam"]
    for name in names:
        kernel.Kernel(*name.split("."))._cached()
    script = f"""
import sys
from fleettrain.cpu.kernel import Kernel
assert all(Kernel(*name.split("."))._loaded for name in {names})
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
