import errno
import json
import os
import weakref

import numpy as np
import pytest
import safetensors.numpy

from fleettrain import storage
from fleettrain.errors import CheckpointError, PeerError
from fleettrain.storage import saves
from fleettrain.storage.folder import Folder
from fleettrain.utils.tree import split
from tests import jobs

TYPES = "bool uint8 int8 int16 uint16 int32 int64 uint64 float16 float32 float64 complex64"
TREE = {
    "arrays": {name: np.arange(6).reshape(2, 3).astype(name) for name in TYPES.split()},
    "odd": [
        np.zeros((0, 3)),
        np.array(2.5),
        np.arange(6).reshape(2, 3).T,
        np.arange(3, dtype=">i4"),
    ],
    "plain": {"step": 3, 7: ("权重", None, float("inf"), 0.1)},
}


def contents(path):
    tree, parts = storage.read(path)
    return tree, list(parts)


@pytest.mark.parametrize("name", ["model", "a/b [1]*::c/模型", "memory://saves/model"])
def test_round_trip(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    parts = [{"ids": np.arange(n)} for n in range(3)]
    storage.write(name, {"old": 1}, [{"old": 2}] * 5)
    storage.write(name, TREE, iter(parts))
    tree, loaded = contents(name)
    np.testing.assert_equal((tree, loaded), (TREE, parts))
    assert [array.dtype.name for array in tree["arrays"].values()] == TYPES.split()
    assert len(Folder(name).names()) == 5


def test_a_local_folder_needs_no_fsspec():
    code = "import sys; from fleettrain import storage; storage.write('a', 1); storage.read('a')"
    jobs.run(["-c", f"{code}; assert 'fsspec' not in sys.modules"])


def test_the_files_are_plain_safetensors(tmp_path):
    storage.write(tmp_path, TREE)
    arrays = safetensors.numpy.load_file(next(tmp_path.glob("main-*")))
    np.testing.assert_equal(arrays, split(TREE)[1])


def test_parts_are_not_held_together(tmp_path):
    made = []

    def parts():
        for _ in range(4):
            assert sum(ref() is not None for ref in made) <= 1
            made.append(weakref.ref(array := np.ones(10)))
            yield array

    storage.write(tmp_path, {}, parts())
    assert len(contents(tmp_path)[1]) == 4


def test_only_its_own_files_are_touched(tmp_path):
    storage.write(tmp_path / "save", 1)
    (tmp_path / "save/model.safetensors").write_text("mine")
    storage.write(tmp_path / "save", 2)
    saves.delete_save(Folder(tmp_path / "save"))
    assert os.listdir(tmp_path / "save") == ["model.safetensors"]
    with pytest.raises(CheckpointError, match=r"already holds 'model\.safetensors'"):
        storage.write(tmp_path / "save", 3)
    with pytest.raises(CheckpointError, match="is a file"):
        storage.write(tmp_path / "save/model.safetensors", 3)


@pytest.mark.parametrize("fails_at", range(5))
def test_a_failed_write_leaves_one_whole_save(tmp_path, monkeypatch, fails_at):
    storage.write(tmp_path, "old", ["old part"])
    calls = iter(range(100))

    def sync(descriptor):
        if next(calls) == fails_at:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(CheckpointError, match="No space left"):
        storage.write(tmp_path, "new", ["new part"])
    renamed = fails_at == 4
    assert contents(tmp_path) == (("new", ["new part"]) if renamed else ("old", ["old part"]))


def test_an_error_from_the_parts_passes_through_and_leaves_nothing(tmp_path):
    def parts():
        yield 1
        raise PeerError("server 0 is dead")

    with pytest.raises(PeerError):
        storage.write(tmp_path, 1, parts())
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("value", [object(), np.array(["text"]), np.array([None])])
def test_what_cannot_be_stored_is_named(tmp_path, value):
    with pytest.raises(CheckpointError, match="outer/inner"):
        storage.write(tmp_path, {"outer": {"inner": value}})


def test_a_damaged_part_is_found_before_anything_is_returned(tmp_path):
    storage.write(tmp_path, 1, [np.ones(4), np.ones(4)])
    part = next(tmp_path.glob("part-00001-*"))
    part.write_bytes(part.read_bytes()[:-1] + b"x")
    with pytest.raises(CheckpointError, match=f"{part.name} does not match its checksum"):
        storage.read(tmp_path)


def test_a_reformatted_manifest_still_loads_but_a_newer_version_does_not(tmp_path):
    storage.write(tmp_path, TREE)
    path = tmp_path / saves.MANIFEST
    manifest = json.loads(path.read_text())
    path.write_text(
        json.dumps(manifest, indent=2, sort_keys=True), encoding="utf-8-sig", newline="\r\n"
    )
    np.testing.assert_equal(contents(tmp_path)[0], TREE)
    path.write_text(json.dumps({**manifest, "version": 2}))
    with pytest.raises(CheckpointError, match="format version 2"):
        storage.read(tmp_path)


def test_a_huge_manifest_is_refused_unread(tmp_path):
    storage.write(tmp_path, 1)
    os.truncate(tmp_path / saves.MANIFEST, 1 << 36)
    with pytest.raises(CheckpointError, match="is over"):
        storage.read(tmp_path)


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere", "no saved model"), ("", "empty"), ("nope://x", "nope")]
)
def test_a_wrong_path_is_explained(path, message):
    with pytest.raises(CheckpointError, match=message):
        storage.read(path)
