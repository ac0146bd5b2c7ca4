import os
import re
import runpy
from pathlib import Path

import pytest

import fleettrain
from fleettrain.utils import jit

SOURCE = """
from numba import int64
from fleettrain.utils.jit import jit

@jit(int64)
def following(x):
    return x + 1
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/none")
    (tmp_path / "kernels.py").write_text(SOURCE)
    return tmp_path


def came_from_the_cache(sources):
    jit.checksum.cache_clear()
    kernel = runpy.run_path(str(sources / "kernels.py"), run_name=__name__)["following"]
    assert kernel(1) == 2
    return bool(kernel.stats.cache_hits)


def test_the_cache_lasts_until_a_neighbour_changes_and_recovers_from_damage(sources):
    assert [came_from_the_cache(sources) for _ in range(2)] == [False, True]
    (sources / "helpers.py").write_text("STEP = 2")
    assert not came_from_the_cache(sources)
    for index in jit.cache_folder(sources).glob("*.nbi"):
        index.write_bytes(b"")
    assert [came_from_the_cache(sources) for _ in range(2)] == [False, True]


def test_a_kernel_runs_where_nothing_is_writable(sources):
    (sources / "__pycache__").touch()
    assert jit.cache_folder(sources) is None
    assert not came_from_the_cache(sources)


def test_a_cache_that_others_could_write_is_not_read(sources):
    came_from_the_cache(sources)
    jit.cache_folder(sources).chmod(0o777)
    assert not came_from_the_cache(sources)


@pytest.mark.parametrize(("mode", "used"), [(0o777, False), (0o775, False), (0o1777, True)])
def test_a_folder_that_others_could_replace_is_passed_over(sources, monkeypatch, mode, used):
    shared = Path("/tmp", f"fleettrain-test-{os.getpid()}")  # pytest's own folders are closed
    shared.mkdir()
    try:
        shared.chmod(mode)
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(shared))
        assert jit.cache_folder(sources).parent == (shared if used else sources / "__pycache__")
    finally:
        for folder in [*shared.iterdir(), shared]:
            folder.rmdir()


def test_no_kernel_is_cached_in_another_way():
    files = set(Path(fleettrain.__file__).parent.rglob("*.py")) - {Path(jit.__file__)}
    assert not [file for file in files if re.search(r"\bcache=True", file.read_text())]
