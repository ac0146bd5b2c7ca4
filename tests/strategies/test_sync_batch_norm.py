import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Recompute
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError
from fleettrain.strategies import DataParallel
from tests import jobs
from tests.strategies import options as o


class Rectified(nn.BatchNorm1D):
    def forward(self, x):
        return super().forward(x).tanh()


class Normed(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(3)
        self.first = nn.Linear(4, 24)
        self.images = nn.Sequential(
            nn.BatchNorm2D(2, momentum=0.5),
            nn.Conv2D(2, 2, 1),
            nn.BatchNorm(2, act="sigmoid"),
            nn.BatchNorm2D(4, data_format="NHWC"),
            nn.BatchNorm2D(2, use_global_stats=True),
        )
        self.rows = Rectified(24, epsilon=0.1, weight_attr=False, bias_attr=False)
        self.last = nn.Linear(24, 3)

    def forward(self, x):
        return self.last(self.rows(self.images(self.first(x).reshape([-1, 2, 3, 4])).flatten(1)))


class Weightless(Normed):
    """The last rank's rows count for nothing, so it has forward passes but no backward pass."""

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        return {"loss": loss, "weight": float(paddle.distributed.get_rank() < 2)}


def synced(model=Normed, **options):
    return o.trainer_for("momentum", model, sync_batch_norm=True, **options)


def three_ranks():
    trainer = synced()
    layers = [(layer, type(layer)) for layer in trainer.model.sublayers()]
    results = {"plain": o.fit(trainer, (o.X, o.Y))}
    assert [(layer, type(layer)) for layer in trainer.model.sublayers()] == layers
    results["sharded"] = o.fit(synced(shard_optimizer=True))
    results["recomputed"] = o.fit(synced(callbacks=[Recompute("images")]))
    results["accumulated"] = o.fit(synced(accumulate=2))
    results["weightless"] = o.fit(synced(Weightless), epochs=1)
    results["apart"] = o.fit(o.trainer_for("momentum", Normed), epochs=1)
    with pytest.raises(ConfigError, match="compile=True"):
        o.fit(Trainer(Normed(), strategy=DataParallel(sync_batch_norm=True), compile=True))
    return results


@pytest.fixture(scope="module")
def ranks():
    return jobs.call(three_ranks, 3)


@pytest.mark.parametrize("case", ["plain", "sharded", "recomputed"])
def test_equals_one_big_batch(ranks, case):
    expected = o.plain_loop("momentum", Normed)
    for rank in ranks:
        o.assert_close(rank[case], expected)


def test_without_the_option_it_does_not(ranks):
    expected = o.plain_loop("momentum", Normed, epochs=1)
    assert np.abs(ranks[0]["apart"]["last.weight"] - expected["last.weight"]).max() > 1e-3


def test_accumulated_passes_have_statistics_of_their_own(ranks):
    model = Normed()
    optimizer, batches = o.OPTIMIZERS["momentum"](model), o.batches()
    for passes in zip(batches[::2], batches[1::2], strict=True):
        for rows in passes:
            o.backward(model, rows, len(rows) / sum(map(len, passes)))
        o.update(optimizer)
    o.assert_close(ranks[2]["accumulated"], get_weights(model))


def test_a_rank_may_have_no_backward_pass(ranks):
    o.assert_close(ranks[2]["weightless"], ranks[0]["weightless"], 0)
    assert np.abs(ranks[2]["weightless"]["last.bias"]).min() > 0
