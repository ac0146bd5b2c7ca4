from importlib.metadata import version
from pathlib import Path
from weakref import ref

import numpy as np
import paddle
import pytest
import yaml
from paddle import nn
from paddle.static import InputSpec

from fleettrain import Trainer
from fleettrain.callbacks import EMA
from fleettrain.compat.tensors import wrap
from fleettrain.core.ragged import Ragged
from fleettrain.core.weights import get_weights
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.export import frozen_tables
from fleettrain.models import DeepFM, MultiSlotCTR, ResNet50, SparseEmbedding, WideDeep, Word2Vec
from tests import jobs
from tests.strategies.ps_jobs import with_servers

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)).astype("float32"), RNG.integers(2, size=12)
# Neighbours that float64 cannot tell apart, and the ends of the range.
KNOWN = np.array([0, 5, -1, 2**62, 2**62 + 1, 2**63 - 1, -(2**63), 2**60 + 7])
ANY = np.array([*KNOWN, 6, 2**62 + 2, 2**63 - 2, -7])
IDS, NEW_IDS = RNG.choice(KNOWN, (12, 3)), RNG.choice(ANY, (12, 3))


class Batches(paddle.io.IterableDataset):
    def __init__(self, *batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def ready(*batches):
    return paddle.io.DataLoader(Batches(*batches), batch_size=None)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.5), nn.Linear(8, 2))


def trained(model, data=(X, Y), **options):
    trainer = Trainer(model, progress=False, **options)
    trainer.fit(data, epochs=2, batch_size=4)
    return trainer


def ctr(kind, **table):
    return kind(3, 4, embedding_dim=4, hidden=[8], init_scale=0.5, **table)


class Text(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)
        self.register_buffer("offset", paddle.ones([4]), persistable=False)

    def forward(self, tokens, unused, mask):
        self.latest = (self.words(tokens) * mask.unsqueeze(2)).sum(1) / tokens.shape[1]
        return {"logits": self.head(self.latest + self.offset), "more": (self.latest, None)}

    def loss(self, output, label):
        return nn.functional.cross_entropy(output["logits"], label)


def text(rows, length):
    mask = RNG.integers(2, size=(rows, length)).astype("float32")
    return {"mask": mask, "tokens": RNG.integers(9, size=(rows, length)), "unused": X[:rows]}


def trained_on_text():
    return trained(Text(), ready(*({**text(4, n), "label": Y[:4]} for n in (3, 5))))


def ragged(rows, pool, most=3):
    lengths = RNG.integers(most + 1, size=(rows, 3))
    return X[:rows], Ragged(RNG.choice(pool, lengths.sum()), lengths)


def called(model, dense, ids):
    model.eval()
    return model(paddle.to_tensor(dense), Ragged(*map(paddle.to_tensor, ids))).numpy()


def on_servers(folder):
    trainer = trained(ctr(DeepFM), (X, IDS, Y))
    trainer.export(f"{folder}/served")
    return trainer.predict((X, NEW_IDS)), Path(f"{folder}/served.export.yaml").exists()


def cases(folder):
    """Each gives a name, a trainer, the exported model's inputs and what it should answer."""
    trainer = trained(mlp(), callbacks=[EMA(0.9)])
    yield "ema", trainer, {"input": X[:7]}, {"output": trainer.predict((X[:7],))}

    images = RNG.normal(size=(8, 3, 32, 32)).astype("float32")
    trainer = Trainer(ResNet50(3), progress=False)
    trainer.fit((images, Y[:8]), batch_size=8)
    yield "resnet", trainer, {"x": images[:3]}, {"output": trainer.predict((images[:3],))}

    trainer = trained_on_text()
    inputs = text(2, 8)
    output = trainer.predict(inputs)
    trainer.predict(text(3, 2))  # the graph must not keep what this leaves in `latest`
    yield "text", trainer, inputs, {"logits": output["logits"], "more_0": output["more"][0]}

    for name, model in {"fm": ctr(DeepFM), "padded": ctr(WideDeep, padding_idx=2**62)}.items():
        trainer = trained(model, (X, IDS, Y))
        yield name, trainer, {"dense": X, "ids": NEW_IDS}, {"output": trainer.predict((X, NEW_IDS))}

    trainer = trained(Word2Vec(4), (IDS[:, 0], IDS, IDS > 0))
    inputs = {"word": NEW_IDS[:, 0].copy(), "candidates": NEW_IDS}
    yield "words", trainer, inputs, {"output": trainer.predict(tuple(inputs.values()))}

    for pooling, most in [("sum", 3), ("mean", 3), ("mean", 0)]:
        model = ctr(MultiSlotCTR, pooling=pooling, padding_idx=5)
        trainer = trained(model, ready(*((*ragged(4, KNOWN), Y[:4]) for _ in range(3))))
        dense, ids = ragged(9, ANY, most)
        inputs = {"dense": dense, "ids_ids": ids.ids, "ids_lengths": ids.lengths}
        yield f"{pooling}{most}", trainer, inputs, {"output": called(model, dense, ids)}

    _, (output, _), (_, waited) = jobs.call(on_servers, with_servers(1, 2), str(folder))
    assert waited
    yield "served", None, {"dense": X, "ids": NEW_IDS}, {"output": output}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, expected = tmp_path_factory.mktemp("exported"), {}
    for name, trainer, inputs, expected[name] in cases(folder):
        if trainer:
            trainer.export(folder / name)
        np.savez(folder / name, **inputs)
    jobs.run([Path(__file__).with_name("serve_exported.py"), folder])
    return folder, expected


@pytest.mark.parametrize(
    "name", ["ema", "resnet", "text", "fm", "padded", "words", "sum3", "mean3", "mean0", "served"]
)
def test_paddle_inference_matches_predict(exported, name):
    folder, expected = exported
    found = np.load(folder / f"{name}.out")
    assert list(found) == list(expected[name])
    for key, value in expected[name].items():
        np.testing.assert_allclose(found[key], value, 0, 1e-5, strict=True)


def test_sizes_that_varied_are_free(exported):
    manifest = yaml.safe_load((exported[0] / "text.export.yaml").read_text())
    assert manifest["format"] == 1
    assert manifest["inputs"] == [
        {"name": "mask", "dtype": "float32", "shape": [None, None]},
        {"name": "tokens", "dtype": "int64", "shape": [None, None]},
        {"name": "unused", "dtype": "float32", "shape": [None, 4]},
    ]


class Tables(nn.Layer):
    class Doubled(SparseEmbedding):
        def forward(self, ids):
            return super().forward(ids) * 2

    class Negated(Doubled):
        def forward(self, ids):
            return -super().forward(ids)

    def __init__(self):
        super().__init__()
        self.table, self.rest = self.Negated(4, per_slot=True, init_scale=1), mlp()

    def forward(self, ids):
        self.latest = self.table(ids).sum(1)
        return self.rest(self.latest)


@pytest.mark.parametrize("compile", [False, True])
def test_the_model_is_left_as_it_was(tmp_path, compile):
    trainer = trained(mlp(), compile=True) if compile else trained(Tables(), (IDS, Y))
    inputs = X if compile else NEW_IDS

    def looks():
        layers = trainer.model.sublayers(include_self=True)
        return [(type(layer), layer.training, layer.forward, set(vars(layer))) for layer in layers]

    expected, weights, before = trainer.predict((inputs,)), get_weights(trainer.model), looks()
    trainer.export(f"{tmp_path}/new/")
    assert looks() == before
    np.testing.assert_equal(get_weights(trainer.model), weights)
    found = paddle.jit.load(f"{tmp_path}/new/model")(paddle.to_tensor(inputs))
    np.testing.assert_allclose(found.numpy(), expected, 0, 1e-5)
    trainer.fit((inputs, Y))
    assert not np.array_equal(trainer.predict((inputs,)), expected)


def test_without_data_it_needs_input_spec(tmp_path):
    trainer = Trainer(Tables(), progress=False)
    with pytest.raises(ConfigError, match=r"has seen none.*input_spec="):
        trainer.export(tmp_path / "m")
    with pytest.raises(ConfigError, match="'ids' is a int"):
        trainer.export(tmp_path / "m", input_spec=[3])
    trainer.export(tmp_path / "m", input_spec=[InputSpec([None, None], "int64", "slots")])
    assert "name: slots" in (tmp_path / "m.export.yaml").read_text()
    found = paddle.jit.load(f"{tmp_path}/m")(paddle.to_tensor(IDS))
    np.testing.assert_allclose(found.numpy(), trainer.predict((IDS,)), 0, 1e-5)


def test_the_copy_of_a_table_is_freed(tmp_path, monkeypatch):
    copies = []
    monkeypatch.setattr(frozen_tables, "wrap", lambda a: copies.append(ref(a)) or wrap(a))
    Trainer(Tables()).export(tmp_path / "m", input_spec=InputSpec([None, 3], "int64"))
    assert copies
    assert all(copy() is None for copy in copies)


class ThroughNumpy(nn.Linear):
    def forward(self, x):
        return super().forward(paddle.to_tensor(np.sort(x.numpy(), axis=1).astype("float32")))


def test_a_failure_keeps_the_earlier_export(tmp_path):
    trainer = trained(mlp())
    trainer.export(tmp_path / "m")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ConfigError, match=r"(?s)ThroughNumpy cannot be .*test_export\.py"):
        trained(ThroughNumpy(4, 2)).export(tmp_path / "m")
    assert paddle.in_dynamic_mode()
    with pytest.raises(CheckpointError, match="cannot export to"):
        trainer.export(tmp_path / "m.pdiparams" / "m")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class Unusual(nn.Linear):
    def forward(self, x):
        return super().forward(paddle.polygamma(x.abs() + 1, 1))


def test_onnx(tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    if paddle.__version__ < "3" and version("paddle2onnx") >= "2":
        pytest.skip("Paddle 2.6 needs paddle2onnx 1")
    # This is the package that would install others.
    (tmp_path / "polygraphy.py").write_text("raise SystemExit('polygraphy was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    trainer = trained_on_text()
    trainer.export(tmp_path / "out" / "m.onnx")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"m.onnx", "m.onnx.export.yaml"}
    session, inputs = runtime.InferenceSession(tmp_path / "out" / "m.onnx"), text(2, 8)
    logits, more = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
    expected = trainer.predict(inputs)
    np.testing.assert_allclose(logits, expected["logits"], 0, 1e-5)
    np.testing.assert_allclose(more, expected["more"][0], 0, 1e-5)

    with pytest.raises(ConfigError, match=r"(?s)paddle2onnx cannot convert.*unsupported operators"):
        trained(Unusual(4, 2)).export(tmp_path / "m.onnx")
    with pytest.raises(ConfigError, match="SparseEmbedding"):
        trained(Tables(), (IDS, Y)).export(tmp_path / "m.onnx")
