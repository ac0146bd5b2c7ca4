"""Runs under `Static`, each with the plain dynamic loop that it must equal."""

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.distributed import fleet

from fleettrain import Trainer
from fleettrain.core.weights import get_weights
from fleettrain.strategies import Static

ON_FLEET = paddle.__version__.startswith("2.")
needs_fleet = pytest.mark.skipif(not ON_FLEET, reason="Paddle 3 has no static optimizers in fleet")
ROWS, BATCH = 22, 7  # uneven ranks, and a last batch with one row
_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS, 5)).astype("float32")
Y = _random.integers(0, 3, ROWS)
TOKENS = _random.integers(1, 9, (ROWS, 4))
# With two ranks, one has nothing but padding in the second batch. So has the whole last batch.
MASK = (_random.random((ROWS, 4)) < 0.7).astype("float32")
MASK[7:11] = MASK[21] = 0


def options(**fields):
    strategy = fleet.DistributedStrategy()
    for name, value in fields.items():
        setattr(strategy, name, value)
    return strategy


def mlp(*middle):
    paddle.seed(1)
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))


class Tagger(nn.Layer):
    """Dict batches, tied weights, an unused layer, and a loss that is a mean over tokens."""

    def __init__(self):
        super().__init__()
        paddle.seed(2)
        self.embedding, self.unused = nn.Embedding(9, 6), nn.Linear(2, 2)

    def training_step(self, batch):
        vectors = self.embedding(batch["tokens"]).tanh()
        logits = paddle.matmul(vectors, self.embedding.weight, transpose_y=True)
        losses = nn.functional.cross_entropy(logits, 8 - batch["tokens"], reduction="none")
        count = batch["mask"].sum()
        return {"loss": (losses.reshape([-1, 4]) * batch["mask"]).sum() / count, "weight": count}


def sgd(model):
    return optimizer.SGD(0.1, model.parameters())


def momentum(model):
    return optimizer.Momentum(0.1, 0.9, model.parameters())


def adam(model):
    return optimizer.Adam(0.01, parameters=model.parameters())


def scheduled(model):
    return optimizer.AdamW(
        optimizer.lr.StepDecay(0.02, 2, 0.5),
        parameters=model.parameters(),
        weight_decay=0.1,
        apply_decay_param_fun=lambda name: ".b_" not in name,
        grad_clip=nn.ClipGradByGlobalNorm(0.3),
    )


def fit(model, make, data=(X, Y), fleet_strategy=None, batch=BATCH, epochs=2, **arguments):
    trainer = Trainer(
        model, make(model), strategy=Static(fleet_strategy), progress=False, **arguments
    )
    history = trainer.fit(data, epochs=epochs, global_batch_size=batch, shuffle=False)
    return {"weights": get_weights(model), "history": history}


def loss_on(model, rows):
    if isinstance(model, Tagger):
        batch = {"tokens": paddle.to_tensor(TOKENS[rows]), "mask": paddle.to_tensor(MASK[rows])}
        return model.training_step(batch)["loss"] if MASK[rows].any() else None
    return nn.functional.cross_entropy(model(paddle.to_tensor(X[rows])), paddle.to_tensor(Y[rows]))


def plain_loop(model, make, batch=BATCH, epochs=2):
    plain = make(model)
    for start in list(range(0, ROWS, batch)) * epochs:
        if (loss := loss_on(model, slice(start, start + batch))) is not None:
            loss.backward()
            plain.step()
            plain.clear_grad()
            if isinstance(plain._learning_rate, optimizer.lr.LRScheduler):
                plain._learning_rate.step()
    return get_weights(model)


def assert_close(weights, expected, tolerance=1e-5):
    assert weights.keys() == expected.keys()
    for name, value in weights.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=tolerance, err_msg=name)


def merge(steps, avg=True):
    return options(gradient_merge=True, gradient_merge_configs={"k_steps": steps, "avg": avg})


TAGS = {"tokens": TOKENS, "mask": MASK}
#: By name: a run, and its reference. Both hold at any world size.
CASES = {
    "sgd": (lambda: fit(mlp(), sgd), lambda: plain_loop(mlp(), sgd)),
    "schedule and clipping": (lambda: fit(mlp(), scheduled), lambda: plain_loop(mlp(), scheduled)),
    "accumulate": (
        lambda: fit(mlp(), scheduled, accumulate=3),
        lambda: plain_loop(mlp(), scheduled, 3 * BATCH),
    ),
    "gradient merge": (
        lambda: fit(mlp(), momentum, fleet_strategy=merge(2)),
        lambda: plain_loop(mlp(), momentum, 2 * BATCH),
    ),
    "own weight": (lambda: fit(Tagger(), momentum, TAGS), lambda: plain_loop(Tagger(), momentum)),
    "own weight, accumulated": (
        lambda: fit(Tagger(), momentum, TAGS, accumulate=2),
        lambda: plain_loop(Tagger(), momentum, 2 * BATCH),
    ),
}
