"""Steps and losses that the model brings, in one process."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

from examples import seq2seq
from fleettrain import Callback, Trainer
from fleettrain.core.loss.step_output import read_result
from fleettrain.errors import ConfigError, DataError
from fleettrain.strategies import Static
from tests import plain

X, Y = DATA = plain.classes()


def fit(model, data=DATA, val_data=None, batch_size=16, **options):
    trainer = Trainer(model, plain.momentum(model), progress=False, **options)
    return trainer, trainer.fit(data, val_data, batch_size=batch_size, shuffle=False)[-1]


def expected(loss=F.cross_entropy, data=DATA):
    model = plain.mlp()
    return plain.loop(model, plain.momentum(model), data, 16, loss=loss)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = plain.mlp()

    def forward(self, x):
        return self.net(x)


@dataclass
class Output:
    loss: Any
    logits: Any
    hidden_states: Any = None


FORMS = {
    "tensor": lambda loss, logits: logits if loss is None else loss,
    "tuple": lambda loss, logits: logits if loss is None else (loss, logits, logits * 2),
    "dict": lambda loss, logits: {"hidden": logits * -1, "logits": logits, "loss": loss},
    "object": Output,
}


class TakesLabels(Net):
    def __init__(self, form):
        super().__init__()
        self.form = FORMS[form]

    def forward(self, x, mask=None, labels=None):
        logits = self.net(x)
        loss = None if labels is None else F.cross_entropy(logits, labels, label_smoothing=0.2)
        return self.form(loss, logits)


def smoothed(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("data", [DATA, {"labels": Y, "x": X}], ids=["tuple", "dict"])
def test_a_model_that_takes_labels_trains_on_its_own_loss(form, data):
    model = TakesLabels(form)
    trainer, last = fit(model, data, data, 8, accumulate=2, metrics=["accuracy"])
    plain.assert_close(plain.weights(model.net), expected(smoothed))
    logits = model.net(paddle.to_tensor(X))
    assert last["val_accuracy"] == pytest.approx((logits.numpy().argmax(1) == Y).mean())
    assert last["val_loss"] == pytest.approx(smoothed(logits, paddle.to_tensor(Y)).item())
    assert ("accuracy" in last) == (form != "tensor")
    for predicted in trainer.predict(data), trainer.predict(X):
        found = predicted["logits"] if isinstance(predicted, dict) else predicted
        np.testing.assert_allclose(found, logits.numpy(), atol=1e-6)


@pytest.mark.parametrize("options", [{"compile": True}, {"strategy": Static()}], ids=str)
def test_its_own_loss_as_a_graph(options):
    class Squares(Net):
        def forward(self, x, labels=None):
            return ((self.net(x) - labels) ** 2).mean(), self.net(x)

    model, data = Squares(), (X, X[:, :3].copy())
    fit(model, data, **options)
    plain.assert_close(plain.weights(model.net), expected(F.mse_loss, data))


def test_accuracy_is_the_default_only_for_one_class_a_row():
    class Regression(Net):
        def forward(self, x, labels=None):
            return F.mse_loss(self.net(x), labels), self.net(x)

    assert {"accuracy", "val_accuracy"} < fit(TakesLabels("tuple"), DATA, DATA)[1].keys()
    data = X, X[:, :3].copy()
    assert fit(Regression(), data, data)[1].keys() == {"epoch", "step", "loss", "val_loss"}


def test_labels_without_a_loss_leave_the_default_loss_and_no_mark():
    class Margin(nn.Layer):
        def __init__(self):
            super().__init__()
            self.net = plain.mlp(nn.BatchNorm1D(8), nn.Dropout(0.3))

        def forward(self, x, labels=None):
            return self.net(x) * (1 if labels is None else 9)

    model, same = Margin(), plain.mlp(nn.BatchNorm1D(8), nn.Dropout(0.3))
    assert fit(model)[1] == fit(same)[1]
    plain.assert_close(plain.weights(model.net), plain.weights(same), 0)


class Generates(Net):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        assert not (self.training or paddle.is_grad_enabled())
        return {"output": self.predict_step(batch), "label": batch[1]}

    def predict_step(self, batch):
        return self(batch[0]).argmax(1)


def test_validation_and_prediction_steps(tmp_path):
    def same(output, label):
        return (np.asarray(output) == np.asarray(label)).mean()

    model = Generates()
    trainer, last = fit(model, DATA, DATA, metrics=[same])
    found = model(paddle.to_tensor(X)).numpy().argmax(1)
    assert last.keys() == {"epoch", "step", "loss", "val_same"}
    assert last["val_same"] == pytest.approx((found == Y).mean())
    np.testing.assert_array_equal(trainer.predict(DATA), found)
    np.testing.assert_array_equal(trainer.predict(X, batch_size=53), found)


def test_the_seq2seq_example_is_validated_by_what_it_generates():
    trainer, history = seq2seq.train(epochs=2, rows=96, held_out=4)
    assert history[1]["val_loss"] < history[0]["val_loss"]
    assert history[1]["val_exact_match"] == 0
    data = seq2seq.dates(4)
    texts = trainer.predict({"source": data["source"]})
    data["target"][:3] = seq2seq.encode(texts[:3], seq2seq.TARGET)
    assert trainer.evaluate(data)["exact_match"] == 0.75


def test_a_validation_step_has_a_loss_of_its_own_kind():
    class Sums(Net):
        def validation_step(self, batch):
            return self(batch[0]).abs().sum()

    model = Sums()
    last = fit(model, DATA, DATA)[1]
    plain.assert_close(plain.weights(model.net), expected())
    assert last["val_loss"] == pytest.approx(model(paddle.to_tensor(X)).abs().sum().item())


def test_further_scalars_are_kept_apart():
    loss = paddle.ones([])
    loss.stop_gradient = False
    extra = {"loss_a": loss * 2, "loss2": 1, "height": np.float32(3), "logp": np.ones(1)}
    scalars = read_result({"loss": loss, **extra}, None, None, None).scalars
    assert scalars["loss_a"].stop_gradient
    assert [float(value) for value in scalars.values()] == [2, 1, 3, 1]


@pytest.mark.parametrize(
    ("key", "meant"),
    [("weights", "weight"), ("wieght", "weight"), ("Output", "output"), ("lable", "label")],
)
def test_a_misspelt_key_is_an_error(key, meant):
    with pytest.raises(ConfigError, match=f"Did you mean '{meant}'"):
        read_result({"loss": paddle.ones([]), key: 1.0}, None, None, None)


def test_a_further_key_takes_one_value():
    with pytest.raises(ConfigError, match=r"'logits': float32 \[4\]. Take its mean"):
        read_result({"loss": paddle.ones([]), "logits": paddle.ones([4])}, None, None, None)


class Heads(Net):
    def forward(self, x):
        return self.net(x), self.net(x)[:, :1]


def both(logits, value, label, target):
    return [F.cross_entropy(logits, label), F.mse_loss(value, target)]


@pytest.mark.parametrize(
    "options",
    [
        {"loss": both, "labels": [InputSpec([None], "int64"), InputSpec([None, 1])]},
        {"loss": [nn.CrossEntropyLoss(), F.mse_loss]},
    ],
    ids=["returned", "given"],
)
def test_a_list_of_losses_trains_as_under_paddles_model(options):
    data = X, Y[:, None], X[:, 5:].copy()
    specs = [
        InputSpec([None, field.shape[1]], name=n) for field, n in zip(data, "xyz", strict=True)
    ]
    reference = paddle.Model(theirs := Heads(), specs[:1], specs[1:])
    reference.prepare(plain.momentum(theirs), both)
    for start in range(0, len(X), 16):
        x, *labels = (field[start : start + 16] for field in data)
        reference.train_batch([x], labels)
    fit(model := Heads(), data, None, 8, accumulate=2, **options)
    plain.assert_close(plain.weights(model), plain.weights(theirs))


def test_losses_that_cannot_be_paired_or_added():
    with pytest.raises(DataError, match="3 losses and 2 outputs"):
        fit(Heads(), loss=[F.mse_loss] * 3)
    with pytest.raises(ConfigError, match="as a list"):
        fit(Net(), loss=lambda output, label: (output.mean(), output.mean()))


def test_lightnings_names_are_errors():
    class Configures(Net):
        def configure_optimizers(self):
            return plain.momentum(self)

    class Numbered(Net):
        def validation_step(self, batch, batch_idx):
            pass

    with pytest.raises(ConfigError, match="make_optimizer"):
        Trainer(Configures()).fit(DATA)
    with pytest.raises(ConfigError, match=r"'batch_idx'. Write validation_step\(self, batch\)"):
        Trainer(Numbered())


class Replace(Callback):
    def __init__(self, change):
        self.change, self.seen = change, []

    def on_batch(self, state):
        self.seen.append((state.batch_index, state.batch_roles().labels))
        state.batch = self.change(state.batch)


@pytest.mark.parametrize("strategy", [None, Static()], ids=["eager", "static"])
def test_a_callback_replaces_each_micro_batch_in_training(strategy):
    def change(batch):
        return {**batch, "x": batch["x"] * 2, "sample_weight": batch["x"][:, 0].abs()}

    data, changed = {"x": X, "y": Y}, {"x": X * 2, "y": Y, "sample_weight": abs(X[:, 0])}
    options = {"callbacks": [callback := Replace(change)], "strategy": strategy, "accumulate": 2}
    last = fit(model := Net(), data, data, 8, **options)[1]
    same = Net()
    assert last == pytest.approx(fit(same, changed, data)[1], abs=1e-5)
    plain.assert_close(plain.weights(model), plain.weights(same))
    assert callback.seen == [(index % 2, ["y"]) for index in range(7)]


def test_a_replaced_batch_keeps_its_rows():
    with pytest.raises(ConfigError, match="sample_weight of 0"):
        fit(Net(), callbacks=[Replace(lambda batch: [field[:3] for field in batch])])


def test_its_own_loss_over_padded_tokens_and_over_labels_by_key():
    class Spans(Net):
        def forward(self, x, start=None, end=None):
            first, last = self.net(x), self.net(-x)
            if start is None:
                return first, last
            return (F.cross_entropy(first, start) + F.cross_entropy(last, end)) / 2, first, last

    padded = np.where(X[:, 4] > 0.5, -100, Y)
    data = {"x": X, "start": padded, "end": padded}
    options = {"labels": ["start", "end"], "metrics": ["accuracy"]}
    trainer, last = fit(model := Spans(), data, data, 8, accumulate=2, **options)
    same = Spans()
    fit(same, data, **options)
    plain.assert_close(plain.weights(model), plain.weights(same))
    right = [(each.argmax(1) == Y)[padded >= 0].mean() for each in trainer.predict(data)]
    assert [last["val_accuracy_0"], last["val_accuracy_1"]] == pytest.approx(right)
