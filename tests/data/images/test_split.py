import numpy as np
import pytest

from fleettrain.data import ImageFolder, ImageList
from fleettrain.data.images.splitting import held_out
from fleettrain.errors import ConfigError
from tests.data.images.pictures import epoch, picture, save


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    for number, name in enumerate(["cat"] * 15 + ["dog"] * 5 + ["eel"]):
        save(root / name / f"{number}.jpg", picture(16, 16, number))
    return root


@pytest.mark.parametrize("listed", [False, True])
def test_a_split_is_stratified_seeded_and_not_augmented(pets, listed):
    whole = ImageFolder(pets, size=8)
    if listed:
        names = [whole.classes[label] for label in whole.labels]
        whole = ImageList({"path": whole.paths, "label": names}, size=8)
    train, val = whole.split(0.2)
    assert (len(whole), len(train), len(val)) == (21, 17, 4)
    assert sorted(train.paths + val.paths) == sorted(whole.paths)
    assert val.paths == whole.split(0.2)[1].paths != whole.split(0.2, seed=1)[1].paths
    assert train.num_classes == val.num_classes == 3
    assert val.row_names() == {"path": val.paths}
    assert np.array_equal(epoch(val, training=True)[0], epoch(val)[0])
    assert not np.array_equal(epoch(train, training=True)[0], epoch(train)[0])
    assert val.labels.tolist() == [0, 0, 0, 1]
    val.follow({"classes": {"dog": 0, "eel": 1, "cat": 2}})
    assert val.labels.tolist() == [2, 2, 2, 0] and train.classes == ["cat", "dog", "eel"]


def test_a_transform_must_be_settled_for_validation(pets):
    whole = ImageFolder(pets, size=8, transform=np.flipud)
    with pytest.raises(ConfigError, match="val_transform="):
        whole.split(0.2)
    assert [r.transform for r in whole.split(0.2, val_transform=None)] == [np.flipud, None]
    with pytest.raises(ConfigError, match="between 0 and 1"):
        whole.split(10)


def test_each_class_gives_its_part():
    rng = np.random.default_rng(0)
    for _ in range(100):
        counts, fraction = rng.integers(2, 60, rng.integers(1, 20)), rng.uniform(0.05, 0.5)
        labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
        held = np.bincount(labels[held_out(labels, fraction, rng)], minlength=len(counts))
        assert held.sum() == max(round(fraction * len(labels)), 1)
        assert (abs(held - fraction * counts) < 1).all() and (held < counts).all()
