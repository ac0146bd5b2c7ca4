"""Features drawn together: on two ranks, each equals one unbroken process or is refused at once.

COMBINATIONS=500 draws more, and TEST_SEED other ones.
"""

import os
import random
from contextlib import suppress

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from fleettrain import Trainer, Validation
from fleettrain.callbacks import AMP, CSV, EMA, Checkpoint, EarlyStopping, Recompute
from fleettrain.errors import ConfigError
from fleettrain.strategies import DataParallel, ParameterServer, Static
from tests import jobs, plain
from tests.callbacks.runs import At, Crashed, Steps
from tests.strategies.ps_jobs import colocated

X, Y = plain.classes()
IDS = Y * 2 + np.arange(len(Y)) % 2
BATCH = 13  # which leaves one row for the last batch, and so none for one rank


def generated():
    yield from zip(X, IDS, Y, strict=True)


DATA = {
    "arrays": lambda: (X, IDS, Y),
    "dict": lambda: {"label": Y, "ids": IDS, "x": X},
    "weighted": lambda: {"x": X, "ids": IDS, "label": Y, "sample_weight": np.abs(X[:, 5])},
    "rows": lambda: list(generated()),
    "dataset": lambda: plain.Rows(X, IDS, Y),
    "stream": lambda: plain.RowStream(X, IDS, Y),
    "loader": lambda: paddle.io.DataLoader(plain.Rows(X, IDS, Y), batch_size=BATCH, shuffle=True),
}
STRATEGIES = {
    "data-parallel": DataParallel,
    "sharded": lambda: DataParallel(shard_optimizer=True),
    "synchronised BatchNorm": lambda: DataParallel(sync_batch_norm=True),
    "static": Static,
    "servers": ParameterServer,
}
CALLBACKS = {
    "AMP": lambda folder: AMP(),
    "CSV": lambda folder: CSV(f"{folder}.csv"),
    "EMA": lambda folder: EMA(0.7),
    "Recompute": lambda folder: Recompute(),
    "EarlyStopping": lambda folder: EarlyStopping("loss", patience=1, min_delta=0.1),
}


def draw(seed):
    rng = random.Random(seed)
    return {
        "data": rng.choice(list(DATA)),
        "strategy": rng.choice(list(STRATEGIES)),
        "callbacks": rng.sample(list(CALLBACKS), rng.randrange(3)),
        "optimizers": rng.choice(["one", "one", "side by side", "in turns"]),
        "table": rng.random() < 0.4,
        "accumulate": rng.choice([1, 1, 2]),
        "sets": rng.randrange(3),
        "val_every_steps": rng.choice([None, 2, 3]),
        "every_steps": rng.choice([None, 1, 2]),
        "crash_at": rng.choice([None, *range(1, 9)]),
    }


FIRST = 10_000 * int(os.environ.get("TEST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("COMBINATIONS", 24)))


class Net(nn.Layer):
    recompute_layers = ["dense"]

    def __init__(self, table):
        super().__init__()
        self.dense = plain.mlp()
        self.table = nn.Embedding(6, 3, sparse=table)

    def forward(self, x, ids):
        return self.dense(x) + self.table(ids)


class InTurns(Net):
    def training_step(self, batch, optimizer_index):
        x, ids, label = map(batch.get, ("x", "ids", "label")) if isinstance(batch, dict) else batch
        return F.cross_entropy(self(x, ids), label) * (1 + optimizer_index)


def train(drawn, folder, strategy=None, more=()):
    model = (InTurns if drawn["optimizers"] == "in turns" else Net)(drawn["table"])
    rate = paddle.optimizer.lr.ExponentialDecay(0.03, 0.9)
    if drawn["optimizers"] == "one":
        optimizers = paddle.optimizer.Adam(rate, parameters=model.parameters())
    else:
        first = paddle.optimizer.Momentum(rate, parameters=model.dense.parameters())
        optimizers = [first, paddle.optimizer.Adagrad(0.1, parameters=model.table.parameters())]
    trainer = Trainer(
        model,
        optimizers,
        strategy=strategy,
        callbacks=[*(CALLBACKS[name](folder) for name in drawn["callbacks"]), *more],
        accumulate=drawn["accumulate"],
        progress=False,
    )
    make = DATA[drawn["data"]]
    sets = [None, make(), [Validation("a", make()), Validation("b", (X[:7], IDS[:7], Y[:7]))]]
    history = trainer.fit(
        make(),
        sets[drawn["sets"]],
        epochs=3,
        global_batch_size=BATCH,
        val_every_steps=drawn["val_every_steps"] if drawn["sets"] else None,
    )
    return {"history": history, "predicted": trainer.predict((X, IDS))}


def attempt(drawn, folder, launched):
    steps = Steps()
    try:
        if not launched:
            return train(drawn, folder, more=[steps])
        for crash_at in drawn["crash_at"], None:
            checkpoint = Checkpoint(folder, drawn["every_steps"], monitor="loss")
            more = [steps, checkpoint, At(crash_at)]
            with suppress(Crashed):
                return train(drawn, folder, STRATEGIES[drawn["strategy"]](), more)
    except ConfigError as error:
        return {"refused": str(error), "steps": steps.seen}


def attempt_all(folder, seeds):
    return {seed: attempt(draw(seed), f"{folder}/{seed}", True) for seed in seeds}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("combinations"))
    return jobs.call(attempt_all, colocated(2), folder, list(SEEDS), timeout=180 + 5 * len(SEEDS))


def test_most_draws_train(ranks):
    assert sum("refused" not in result for result in ranks[0].values()) > len(SEEDS) / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination(ranks, seed, tmp_path):
    drawn = draw(seed)
    alone = attempt(drawn, tmp_path / "alone", False)
    for result in (results[seed] for results in ranks):
        if "refused" in result:
            assert not result["steps"], (drawn, result)
            assert drawn["strategy"] == "static" or result == alone, (drawn, result)
            continue
        assert result["history"] == [pytest.approx(e, abs=2e-5) for e in alone["history"]], drawn
        np.testing.assert_allclose(
            result["predicted"], alone["predicted"], 0, 5e-5, err_msg=str(drawn)
        )
