"""Losses as scripts write them, and the update of one big batch that each must give."""

from functools import partial

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.nn.functional import cross_entropy

from fleettrain import Trainer
from tests import plain

ROWS = 13
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, 5, 6)).astype("float32")
CLASSES = _rng.integers(3, size=(ROWS, 5))
REAL = np.arange(5) < np.r_[[0] * 4, _rng.integers(1, 6, ROWS - 4)][:, None]  # 4 empty rows
LABELS = {
    "classes": CLASSES,
    "255": np.where(REAL, CLASSES, 255),
    "padded": np.where(REAL, CLASSES, -100),
    "values": _rng.normal(size=(ROWS, 5, 3)).astype("float32"),
    "flags": _rng.integers(2, size=(ROWS, 5, 3)).astype("float32"),
}
WEIGHTS = paddle.to_tensor([1.0, 2.0, 7.0])


class Halved(nn.CrossEntropyLoss):
    def forward(self, output, label):
        return super().forward(output.reshape([-1, 3]), label.flatten()) / 2


class Likelihood(nn.NLLLoss):
    def forward(self, output, label):
        return super().forward(F.log_softmax(output).transpose([0, 2, 1]), label)


def each(output, label):
    return F.cross_entropy(output, label, reduction="none").reshape(label.shape)


def masked(output, label):
    real = (label >= 0).astype("float32")
    return (each(output, label) * real).sum() / real.sum().clip(min=1)


def counted_in_python(output, label):
    return each(output, label).sum() / max((label >= 0).astype("int64").sum().item(), 1)


def indexed(output, label):
    return each(output, label)[label != 1].mean()


def or_nothing(output, label):
    real = label >= 0
    return each(output, label)[real].mean() if real.any() else output.sum() * 0


def two_heads(output, label):
    loss = partial(F.cross_entropy, label=label, ignore_index=255)
    return loss(output) + 0.4 * loss(output * 2)


def nll(output, label, **options):
    return F.nll_loss(F.log_softmax(output).reshape([-1, 3]), label.flatten(), WEIGHTS, **options)


def focal(output, label):
    return F.sigmoid_focal_loss(output, label, label.sum().reshape([1]))


def row_by_row(output, label):
    losses = [F.mse_loss(o, y) for o, y in zip(output, label, strict=True)]
    return sum(losses) / len(losses)


def dice(output, label):
    chance = F.sigmoid(output)
    return 1 - (2 * (chance * label).sum() + 1) / (chance.sum() + label.sum() + 1)


#: A loss and its labels. The default loss is compared with `masked`.
CASES = {
    "default": (None, "padded"),
    "ignore_index": (nn.CrossEntropyLoss(ignore_index=255), "255"),
    "class weights": (nn.CrossEntropyLoss(weight=WEIGHTS), "classes"),
    "both": (partial(cross_entropy, weight=WEIGHTS, ignore_index=255), "255"),
    "bare": (cross_entropy, "padded"),
    "subclass": (Halved(ignore_index=255), "255"),
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.1), "classes"),
    "nll": (partial(nll, ignore_index=255), "255"),
    "nll layer": (Likelihood(WEIGHTS), "classes"),
    "masked": (masked, "padded"),
    "counted in python": (counted_in_python, "padded"),
    "indexed": (indexed, "classes"),
    "two heads": (two_heads, "255"),
    "two means": (lambda o, y: F.cross_entropy(o, y) + o.square().mean(), "classes"),
    "stacked": (lambda o, y: paddle.stack([F.mse_loss(o, y), F.l1_loss(o, y)]).mean(), "values"),
    "sum by rows": (lambda o, y: F.mse_loss(o, y, "sum") / (2 * y.shape[0]), "values"),
    "columns": (lambda o, y: (o - y).abs().mean(0).sum(), "values"),
    "batchmean": (lambda o, y: F.kl_div(F.log_softmax(o), F.softmax(y), "batchmean"), "values"),
    "scaled first": (lambda o, y: ((o - y).abs() / len(y)).sum(), "values"),
    "or nothing": (or_nothing, "padded"),
    "halved sum": (lambda o, y: F.mse_loss(o, y, "sum") / 2, "values"),
    "focal": (focal, "flags"),
    "row by row": (row_by_row, "values"),
    "summed": (nn.CrossEntropyLoss(reduction="sum"), "classes"),
    "summed nll": (partial(nll, reduction="sum"), "classes"),
    "summed bce": (nn.BCEWithLogitsLoss(reduction="sum"), "flags"),
    "summed mse": (nn.MSELoss("sum"), "values"),
    "summed by hand": (lambda o, y: 0.5 * paddle.sum((o - y) ** 2), "values"),
}


def reference(name):
    """The loss for a plain loop. Paddle's `nll_loss` corrupts memory if it ignores labels."""
    return CASES["both" if name == "nll" else name][0] or masked


class Stepping(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.net, self.function = plain.mlp(), function

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self.function(self(batch[0]), batch[1])


def flat(model):
    return np.concatenate([p.numpy().ravel() for p in model.parameters()])


def expected(name):
    """The loss of one big batch, and the weights after an update on it."""
    labels, model = CASES[name][1], plain.mlp()
    loss = reference(name)(model(paddle.to_tensor(X)), paddle.to_tensor(LABELS[labels]))
    loss.backward()
    plain.momentum(model, 0.01).step()
    return [loss.item()] * 2, flat(model)


def found(name, accumulate=1, rows=ROWS, in_step=False, **options):
    """The same from an evaluation in small batches, and one step of several micro-batches."""
    function, labels = CASES[name]
    model, data = Stepping(function) if in_step else plain.mlp(), (X, LABELS[labels])
    options.update(loss=None if in_step else function, accumulate=accumulate, progress=False)
    trainer = Trainer(model, plain.momentum(model, 0.01), **options)
    evaluated = trainer.evaluate(data, 3)["loss"]
    (entry,) = trainer.fit(data, global_batch_size=rows, shuffle=False)
    return [evaluated, entry["loss"]], flat(model)


def assert_same(actual, wanted):
    np.testing.assert_allclose(actual[0], wanted[0], rtol=2e-5)
    np.testing.assert_allclose(actual[1], wanted[1], atol=2e-6)
