"""Each strategy with each callback either works, or is refused before the first step."""

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.callbacks import make_callback
from fleettrain.errors import ConfigError
from fleettrain.strategies import DataParallel, ParameterServer, Static
from tests import jobs, plain
from tests.callbacks.test_contract import NAMES, NEEDED
from tests.strategies.ps_jobs import colocated

# name: the strategy, whether the model has a sparse table, whether timing leaves the result alone
STRATEGIES = {
    "data-parallel": (DataParallel, False, True),
    "sharded": (lambda: DataParallel(shard_optimizer=True), False, True),
    "local SGD": (lambda: DataParallel(local_sgd_steps=2), False, True),
    "synchronised BatchNorm": (lambda: DataParallel(sync_batch_norm=True), False, True),
    "static": (Static, False, True),
    "sync": (ParameterServer, True, True),
    "async": (lambda: ParameterServer("async"), True, False),
    "geo": (lambda: ParameterServer("geo", geo_steps=2), True, False),
}
X, Y = plain.classes()
DATA = X, Y * 2 + np.arange(len(Y)) % 2, Y


class Net(nn.Layer):
    def __init__(self, sparse):
        super().__init__()
        self.dense = plain.mlp(nn.BatchNorm1D(8))
        self.table = nn.Embedding(6, 3, sparse=sparse)
        self.recompute_layers = ["dense"]

    def forward(self, x, ids):
        return self.dense(x) + self.table(ids)


class Steps(Callback):
    taken = 0

    def on_step_start(self, state):
        self.taken += 1


class OfFeatures(Net):
    """For MixUp, which cannot mix ids."""

    def forward(self, x):
        return super().forward(x, (x[:, 0] > 0).astype("int64"))


def attempt(strategy, callback, folder):
    make, sparse, _ = STRATEGIES[strategy]
    mixes = callback == "MixUp"
    model, data = (OfFeatures(sparse), (X, Y)) if mixes else (Net(sparse), DATA)
    steps, callbacks = Steps(), []
    if callback:
        own = {NEEDED[callback]: f"{folder}/{strategy}/{callback}"} if callback in NEEDED else {}
        if mixes and strategy in ("local SGD", "async", "geo"):
            own = {"across_ranks": False}
        callbacks.append(make_callback(callback, **own))
    optimizer = paddle.optimizer.SGD(0.2, model.parameters())
    try:
        trainer = Trainer(model, optimizer, strategy=make(), callbacks=[*callbacks, steps])
        history = trainer.fit(data, data, epochs=2, global_batch_size=18)
    except ConfigError as error:
        return {"refused": str(error), "steps": steps.taken}
    return {"weights": plain.weights(model), "history": history, "steps": steps.taken}


def attempt_all(folder):
    return {s: {c: attempt(s, c, folder) for c in ["", *NAMES]} for s in STRATEGIES}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return jobs.call(attempt_all, colocated(2), str(tmp_path_factory.mktemp("matrix")))


@pytest.mark.parametrize("callback", NAMES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_with_a_callback(ranks, strategy, callback):
    for results in ranks:
        result, alone = results[strategy][callback], results[strategy][""]
        if "refused" in result:
            assert strategy == "static" and callback in result["refused"]
            assert result["steps"] == 0
            continue
        assert result["steps"] == 6
        assert result["history"][1]["loss"] < result["history"][0]["loss"]
        plain.assert_close(result["weights"], ranks[0][strategy][callback]["weights"], 1e-6)
        if STRATEGIES[strategy][2] and callback != "MixUp":  # which is there to change training
            plain.assert_close(result["weights"], alone["weights"])
