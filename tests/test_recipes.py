"""The recipes' scripts run as they are printed, on small stand-ins for the reader's own files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import csv, parquet
from safetensors.numpy import save_file

from examples.nightly import generate
from fleettrain import storage
from fleettrain.data import Tabular
from fleettrain.data.plan import Plan
from fleettrain.launch import cli
from tests import jobs, manual, plain
from tests.models.pretrained import tiny

RECIPES = manual.DOCS / "recipes"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Write a recipe's files into the working folder. A folder there stands in for the Hub."""
    monkeypatch.chdir(tmp_path)

    def write(recipe):
        for name, text in manual.files_of(RECIPES / f"{recipe}.md").items():
            Path(name).write_text(text, "utf-8")

    yield write
    shutil.rmtree(tmp_path)  # ResNet's files are large


def test_no_page_has_a_script_that_is_not_run_here():
    pages = [page.stem for page in manual.PAGES if ".py" in "".join(manual.files_of(page))]
    assert pages == ["cluster", "ctr", "pictures", "text"]


def test_pictures_are_served_as_they_are_predicted(follow, capsys):
    follow("pictures")
    (published := Path("timm/resnet50.a1_in1k")).mkdir(parents=True)
    (published / "config.json").write_text(json.dumps({"architecture": "resnet50"}))
    save_file(tiny.resnet("timm"), published / "model.safetensors")
    rng = np.random.default_rng(0)
    for path in map(Path, ["pets/cat/0", "pets/cat/1", "pets/dog/0", "pets/dog/1", "new/0"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        blots = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
        blots.resize((128, 96)).save(f"{path}.png")

    tuned = manual.run("tune.py", "--size", 72, "--epochs", 1)
    predicted = capsys.readouterr().out.split()[-1]
    served = manual.run("serve.py", "new/0.png")
    assert capsys.readouterr().out.split()[-1] == predicted and predicted in ("cat", "dog")
    (pixels,) = next(tuned["new"].batches(Plan(1))).data[0]
    (found,) = served["export"].inputs("new/0.png").values()
    np.testing.assert_allclose(found.reshape(pixels.shape), pixels, atol=1e-6)
    np.testing.assert_allclose(served["export"].run(pixels[None])[0], tuned["scores"], atol=0.02)


def test_texts_are_served_as_they_are_predicted(follow):
    follow("text")
    tiny.publish(Path(tiny.MINILM))
    for name in "train.csv", "test.csv":
        csv.write_csv(pa.table(tiny.tastes(12)).rename_columns(["text", "category"]), name)

    tuned, served = manual.run("tune.py"), manual.run("serve.py")
    assert served["export"].classes == sorted(tiny.CLASSES)
    np.testing.assert_allclose(served["scores"][:1], tuned["scores"], atol=1e-4)


def test_the_nights_build_on_each_other_and_are_served(follow):
    follow("ctr")
    for day in 1, 2:
        Path(f"logs/{day}").mkdir(parents=True)
        parquet.write_table(generate(512, day), f"logs/{day}/0.parquet")

    trainers = [manual.run("night.py", "--day", day)["trainer"] for day in (1, 1, 2)]
    assert [trainer.state.step for trainer in trainers] == [2, 2, 4]
    served = manual.run("serve.py")
    rows = Tabular(served["rows"], numeric="price", categorical=["user", "item"], lists="tags")
    logits = trainers[-1].predict(rows)[:, 0]
    np.testing.assert_allclose(served["chances"], 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_a_run_that_moves_to_two_ranks_equals_one_process(follow, capsys):
    follow("cluster")
    alone = manual.run("train.py", "--epochs", 3, "--run", "alone")
    assert alone["results"]["accuracy"] > 0.7

    manual.run("train.py", "--epochs", 2)
    launch = "-m fleettrain launch --nproc_per_node 2 train.py --epochs 3"
    ((_, output),) = jobs.run(launch.split(), cwd=Path.cwd())
    assert "resuming from" in output
    plain.assert_close(storage.read("runs/digits")[0]["model"], storage.read("alone")[0]["model"])

    for name, mark in {"slurm.yml": "#SBATCH --nodes=2", "kubernetes.yml": "kind: Job"}.items():
        assert cli.main(["launch", "--conf", name, "--dry-run", "train.py"]) == 0
        assert mark in capsys.readouterr().out


def test_the_plugin_of_the_recipe_is_the_one_that_is_installed_in_its_own_test():
    plugin = (jobs.ROOT / "examples/plugin/fleettrain_time_limit.py").read_text("utf-8")
    assert plugin[plugin.index("import time") :] in manual.code_of(RECIPES / "plugin.md")
