"""MixUp against a plain loop on soft labels. `trained` also runs in tests/metrics/test_ranks.py."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from fleettrain import Callback, Trainer
from fleettrain.callbacks import MixUp
from fleettrain.errors import ConfigError
from fleettrain.strategies import Static
from tests import plain

X, Y = plain.classes(17)  # the last step has one row
WEIGHTS = (1 + Y).astype("float32")


class Seen(Callback):
    def __init__(self):
        self.batches = []

    def on_batch(self, state):
        self.batches.append(state.batch)


def trained(*callbacks, weighted=False, **options):
    model = plain.mlp()
    data = {"input": X, "label": Y, "sample_weight": WEIGHTS} if weighted else (X, Y)
    callbacks = [MixUp(2.0), *callbacks]
    trainer = Trainer(model, plain.momentum(model), callbacks=callbacks, progress=False, **options)
    history = trainer.fit(data, data, global_batch_size=8, shuffle=False)
    return {**plain.weights(model), **history[0]}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_it_equals_a_loop_on_soft_labels(loss, weighted):
    found = trained(seen := Seen(), weighted=weighted, loss=loss, metrics=["accuracy"])
    shares = [(batch["label"] if weighted else batch[1]).share[0].item() for batch in seen.batches]
    assert len(set(shares)) == 3 and all(0.5 <= share < 1 for share in shares)
    model, right, weights = plain.mlp(), [], WEIGHTS if weighted else np.ones(17, "float32")
    optimizer, hot = plain.momentum(model), np.eye(3, dtype="float32")[Y] * weights[:, None]
    for start, share in zip((0, 8, 16), shares, strict=True):
        rows = (field[start : start + 8] for field in (X, hot))
        x, soft = (paddle.to_tensor(share * f + (1 - share) * np.roll(f, 1, 0)) for f in rows)
        right += list(model(x).numpy().argmax(1) == Y[start : start + 8])
        (-(F.log_softmax(model(x)) * soft).sum() / soft.sum()).backward()
        optimizer.step()
        optimizer.clear_grad()
    expected = plain.weights(model)
    plain.assert_close({name: found[name] for name in expected}, expected)
    assert found["accuracy"] == pytest.approx(np.average(right, weights=weights))
    unmixed = model(paddle.to_tensor(X)).numpy().argmax(1) == Y
    assert found["val_accuracy"] == pytest.approx(np.average(unmixed, weights=weights))


def test_a_static_graph_gives_the_same():
    plain.assert_close(trained(strategy=Static()), trained())


@pytest.mark.parametrize("shape", [(3, 8, 6), (8, 6, 3)])
def test_cutmix_pastes_a_rectangle_of_the_labels_share(shape):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x.astype("float32").flatten(1))

    pictures = np.stack([np.full(shape, value, "uint8") for value in (10, 20)])
    mix = MixUp(0, cutmix_alpha=9.0)
    Trainer(Model(144, 2), callbacks=[mix, seen := Seen()]).fit((pictures, [0, 1]), epochs=3)
    assert len(np.unique(pictures[0])) == 1
    for x, label in seen.batches:
        own = x.numpy()[0] == 10 + 10 * label.own[0].item()
        assert x.dtype == paddle.uint8 and set(np.unique(x.numpy())) == {10, 20}
        assert own.mean() == pytest.approx(label.share[0].item())
        assert set(np.unique(own.sum(shape.index(3)))) == {0, 3}  # in every channel alike


def test_what_cannot_be_mixed_is_refused():
    class Stepping(nn.Linear):
        def training_step(self, batch):
            return self(batch[0]).mean()

    for model, data, mix, message in [
        (nn.Embedding(3, 3), (Y, Y), MixUp(), "Ids cannot be mixed"),
        (plain.mlp(), (X, Y), MixUp(cutmix_alpha=1), "needs pictures"),
        (Stepping(6, 3), (X, Y), MixUp(), "training_step"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Trainer(model, callbacks=[mix]).fit(data)
