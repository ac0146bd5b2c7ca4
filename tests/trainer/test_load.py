"""`trainer.load` of plain files, of what fits, and of the optimizer's state."""

import json

import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import save_file

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.compat.loading import loaded
from fleettrain.errors import CheckpointError
from fleettrain.models import SparseEmbedding
from tests import plain

RNG = np.random.default_rng(0)
IDS, LABELS = RNG.integers(0, 9, (12, 2)), np.arange(12) % 2


def net(classes=2):
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1D(2), nn.Linear(2, classes))


class Towers(nn.Layer):
    def __init__(self, tables=("user",), classes=2, dim=4):
        super().__init__()
        self.tables = nn.LayerDict({name: SparseEmbedding(dim) for name in tables})
        self.scale = self.create_parameter([1], default_initializer=nn.initializer.Constant(1))
        self.head = nn.Linear(dim, classes)

    def forward(self, ids):
        return self.head(self.scale * sum(table(ids) for table in self.tables.values()).sum(1))


def test_a_safetensors_file_loads_in_paddles_layout_and_in_pytorchs(tmp_path):
    for classes, metadata in [(2, {"format": "pt"}), (2, None), (3, None)]:
        weights = {k: RNG.random(v.shape, "f") for k, v in plain.weights(net(classes)).items()}
        theirs = {
            name.replace("_mean", "running_mean").replace(
                "_variance", "running_var"
            ): array.T.copy()
            for name, array in weights.items()
        }
        save_file(weights, tmp_path / "ours.safetensors")
        theirs["1.num_batches_tracked"] = np.array(3)
        save_file(theirs, tmp_path / "theirs.safetensors", metadata)
        for name in ("ours", "theirs"):
            Trainer(model := net(classes)).load(tmp_path / f"{name}.safetensors")
            plain.assert_close(plain.weights(model), weights, 0)
            assert all(map(loaded, model.parameters()))


def test_bfloat16_is_widened(tmp_path):
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}})
    path = tmp_path / "half.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\xc0\x3f\x00\xc0")
    Trainer(model := nn.Embedding(1, 2)).load(path)
    assert model.weight.tolist() == [[1.5, -2]]


def test_what_cannot_be_loaded_says_what_to_do(tmp_path):
    trainer = Trainer(net())
    trainer.save(tmp_path / "saved")
    save_file({"other": np.ones(1)}, tmp_path / "other.safetensors")
    paddle.save(trainer.model.state_dict(), str(tmp_path / "net.pdparams"))
    for name, options, message in [
        ("net.pdparams", {}, r"write: model.set_state_dict\(paddle.load\('.*net.pdparams'\)\)$"),
        ("others.safetensors", {}, "Did you mean 'other.safetensors'"),
        ("other.safetensors", {}, "strict=False"),
        ("other.safetensors", {"strict": False}, "nothing in .* fits"),
        ("saved", {"optimizer": True}, "holds no optimizer state"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            trainer.load(tmp_path / name, **options)


def test_without_strict_a_new_head_and_a_new_table_stay_and_are_named(tmp_path, capsys):
    first = Trainer(Towers(("user", "shop")), callbacks=[Checkpoint(tmp_path)])
    first.fit((IDS, LABELS))
    second = Trainer(model := Towers(("user", "item"), classes=3))
    head = model.head.weight.numpy()
    second.load(tmp_path, strict=False, optimizer=True)
    said = capsys.readouterr().err.splitlines()[-1]
    assert all(name in said for name in ("head.weight", "'tables.item'", "'tables.shop'"))
    assert np.array_equal(model.head.weight.numpy(), head) and not loaded(model.head.weight)
    assert model.scale.item() == first.model.scale.item() != 1 and loaded(model.scale)
    rows = [each.tables["user"](paddle.to_tensor(IDS)).numpy() for each in (model, first.model)]
    assert np.array_equal(*rows) and rows[0].any()
    assert np.isfinite(second.fit((IDS, LABELS))[0]["loss"])

    Trainer(Towers(("user", "shop"), dim=5)).load(tmp_path, strict=False)
    assert "table 'tables.user' was saved with 4 columns" in capsys.readouterr().err


@pytest.mark.parametrize("scheduled", [False, True])
def test_with_the_optimizer_training_goes_on_as_if_it_had_not_stopped(scheduled, tmp_path):
    def trainer(**options):
        model, rate = Towers(), paddle.optimizer.lr.ExponentialDecay(0.1, 0.8)
        own = paddle.optimizer.Adam(rate, parameters=model.parameters()) if scheduled else None
        return Trainer(model, own, lr_interval="step", **options)

    def go_on(trainer):
        trainer.fit((IDS[::-1].copy(), LABELS), batch_size=4, shuffle=False)
        return trainer.predict(IDS)

    first = trainer(callbacks=[Checkpoint(tmp_path)])
    first.fit((IDS, LABELS), batch_size=4)
    whole, bare = trainer(), trainer()
    whole.load(tmp_path, optimizer=True)
    bare.load(tmp_path)
    found, other, expected = go_on(whole), go_on(bare), go_on(first)
    np.testing.assert_allclose(found, expected, atol=1e-7)
    assert abs(other - expected).max() > 1e-4
