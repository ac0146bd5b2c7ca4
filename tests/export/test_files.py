"""What an export takes from the data and a save, and which files it leaves alone."""

import os

import numpy as np
import paddle
import pytest
import yaml
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.data import ImageFolder
from fleettrain.errors import CheckpointError
from fleettrain.models import MultiSlotCTR
from tests.export.test_export import KNOWN, Text, X, Y, ctr, ragged, ready, trained, trained_on_text

GRAPH, OTHER = (".json", ".pdmodel") if paddle.__version__ >= "3" else (".pdmodel", ".json")


@pytest.fixture(scope="module")
def trainer():
    return trained(nn.Linear(4, 2))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def manifest(path):
    return yaml.safe_load(path.with_name(path.name + ".export.yaml").read_text())


def served(path, *inputs):
    return paddle.jit.load(str(path))(*map(paddle.to_tensor, inputs)).numpy()


@pytest.mark.parametrize("file", ["m.json", "m.pdmodel", "m.pdiparams", "m.export.yaml"])
def test_somebody_elses_file_is_left_alone(trainer, tmp_path, file):
    (tmp_path / file).write_text("mine: true")
    with pytest.raises(CheckpointError, match=f"{file} exists.*another name"):
        trainer.export(tmp_path / "m")
    assert contents(tmp_path) == {tmp_path / file: b"mine: true"}


def test_so_is_one_that_took_the_place_of_ours(trainer, tmp_path):
    trainer.export(tmp_path / "m")
    paddle.jit.save(nn.Linear(4, 3), str(tmp_path / "m"), [paddle.static.InputSpec([1, 4])])
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="not as an export left it"):
        trainer.export(tmp_path / "m")
    assert contents(tmp_path) == before


def test_saves_and_checkpoints_stay_whole(tmp_path):
    trainer = trained(nn.Linear(4, 2), callbacks=[Checkpoint(tmp_path / "run")])
    trainer.save(tmp_path / "saved")
    before = contents(tmp_path)
    for path in "saved/fleettrain-manifest", "run/step-00000006/m", "run/best/m":
        with pytest.raises(CheckpointError, match="another"):
            trainer.export(tmp_path / path)
    assert contents(tmp_path) == before
    trainer.export(tmp_path / "saved" / "m")
    assert before.items() < contents(tmp_path).items()


def test_it_replaces_a_first_export_from_the_other_paddle(trainer, tmp_path):
    files = ["m" + OTHER, "m.pdiparams"]
    for file in files:
        (tmp_path / file).write_text("old")
    first = {"format": 1, "fleettrain": "0.1.0", "files": files, "inputs": [], "outputs": []}
    (tmp_path / "m.export.yaml").write_text(yaml.safe_dump(first))
    trainer.export(tmp_path / "m")
    assert set(os.listdir(tmp_path)) == {*manifest(tmp_path / "m")["files"], "m.export.yaml"}
    assert manifest(tmp_path / "m")["files"][0] == "m" + GRAPH
    np.testing.assert_allclose(served(tmp_path / "m", X), trainer.predict(X), atol=1e-5)


def test_it_replaces_an_export_that_was_cut_short(trainer, tmp_path, monkeypatch):
    trained(nn.Linear(4, 3)).export(tmp_path / "m")
    replace = os.replace

    def interrupted(source, target):
        if str(target) == str(tmp_path / "m.pdiparams"):
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        trainer.export(tmp_path / "m")
    trainer.export(tmp_path / "m")
    np.testing.assert_allclose(served(tmp_path / "m", X), trainer.predict(X), atol=1e-5)


class Weighted(nn.Linear):
    def training_step(self, batch):
        return (self(batch["image"]).sum(1) * batch["w"]).mean()


class WeightedWhole(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["image"])

    def training_step(self, batch):
        return (self(batch).sum(1) * batch["w"]).mean()


@pytest.mark.parametrize("kind", [Weighted, WeightedWhole])
def test_fields_that_only_the_step_reads_are_left_out(tmp_path, kind):
    trainer = trained(kind(4, 2), {"w": X[:, 0], "path": ["a"] * 12, "image": X, "label": Y})
    trainer.export(tmp_path / "m")
    assert [entry["name"] for entry in manifest(tmp_path / "m")["inputs"]] == ["image"]
    np.testing.assert_allclose(served(tmp_path / "m", X), trainer.predict({"image": X}), atol=1e-5)


@pytest.mark.parametrize("kind", ["text", "ragged"])
def test_a_loaded_model_needs_no_input_spec(tmp_path, kind):
    if kind == "text":
        first, second = trained_on_text(), Trainer(Text())
    else:
        first = trained(ctr(MultiSlotCTR), ready((*ragged(4, KNOWN), Y[:4])))
        second = Trainer(ctr(MultiSlotCTR))
    first.save(tmp_path / "saved")
    first.export(tmp_path / "first")
    second.load(tmp_path / "saved")
    second.export(tmp_path / "second")
    for side in "inputs", "outputs":
        assert manifest(tmp_path / "second")[side] == manifest(tmp_path / "first")[side]


def test_the_class_names_are_recorded(tmp_path):
    from PIL import Image

    for colour in "red", "blue":
        (tmp_path / "pets" / colour).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / "pets" / colour / "0.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    trained(model, ImageFolder(tmp_path / "pets", size=8)).export(tmp_path / "m")
    assert manifest(tmp_path / "m")["classes"] == {"blue": 0, "red": 1}
