import runpy

import numpy as np
from sklearn.datasets import load_digits

from fleettrain.data import ImageList
from tests import jobs
from tests.data.images.pictures import UNSCALED, epoch, picture, save

EXAMPLE = jobs.ROOT / "examples/resnet50.py"


def test_the_digits_are_written_with_their_labels_and_split_without_overlap(tmp_path):
    lists = runpy.run_path(str(EXAMPLE))["write_digits"](tmp_path)
    train, val = (ImageList(path, size=8, **UNSCALED) for path in lists)
    digits = load_digits()
    assert len({*train.paths, *val.paths}) == train.count() + val.count() == len(digits.target)
    images, labels = epoch(val, batch=100)
    assert np.array_equal(labels, digits.target[::5])
    assert np.corrcoef(images[:, 0].ravel(), digits.images[::5].ravel())[0, 1] > 0.95


def test_it_trains_on_a_folder_and_a_list_with_the_callbacks_of_a_file(tmp_path):
    for row in range(4):
        save(tmp_path / f"train/{row % 2}/{row}.jpg", picture(seed=row))
    (tmp_path / "val.txt").write_text("train/1/1.jpg 1\n")
    (tmp_path / "train.yml").write_text(
        "epochs: 9\ncallbacks: [Recompute, {VisualDL: {logdir: log}}]"
    )
    flags = "--train train --val val.txt --image_size 32 --config train.yml --epochs 1"
    [(_, output)] = jobs.run([EXAMPLE, *flags.split()], [{"OMP_NUM_THREADS": "1"}], cwd=tmp_path)
    assert "epoch 1/1" in output and "validation accuracy" in output
    assert any((tmp_path / "log").rglob("vdlrecords*"))
