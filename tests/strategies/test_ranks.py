"""Real processes on 1, 2 and 3 ranks, against the plain loop."""

import tempfile

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler
from paddle.nn import functional as F
from sklearn.metrics import precision_score, roc_auc_score

from fleettrain import Callback, Trainer
from fleettrain.errors import DataError, NonFiniteError
from fleettrain.strategies.eager import all_reduce
from fleettrain.utils.patching import patched
from tests import jobs, plain

DATA = plain.classes()
BINARY = DATA[0], (DATA[1] == 0).astype("int64")


def masked_loss(output, label):
    """A mean over the rows that are not of class 0, which some shares lack altogether."""
    counted = (label > 0).astype("float32")
    losses = F.cross_entropy(output, label, reduction="none").flatten()
    return {"loss": (losses * counted).sum() / counted.sum(), "weight": counted.sum()}


def clipped(model):
    return plain.momentum(model, weight_decay=0.01, grad_clip=nn.ClipGradByGlobalNorm(0.5))


def spread(data):
    sampler = DistributedBatchSampler(data[0], 4)
    return DataLoader(plain.Rows(*data), batch_sampler=sampler)


# name: model, data, rows per pass, options. 53 rows in 13s leave one for the last pass.
CASES = {
    "arrays": (plain.mlp, tuple, 13, {}),
    "dataset": (plain.mlp, lambda data: plain.Rows(*data), 13, {}),
    "stream": (plain.mlp, lambda data: plain.RowStream(*data), 13, {}),
    "loader": (plain.mlp, spread, 13, {}),
    "a rank never has rows": (plain.mlp, tuple, 2, {}),
    "accumulation": (plain.mlp, tuple, 5, {"accumulate": 3}),
    "branches": (plain.Branches, tuple, 6, {}),
    "branches with accumulation": (plain.Branches, tuple, 3, {"accumulate": 2}),
    "own weight": (plain.mlp, tuple, 7, {"loss": masked_loss}),
    "own weight with accumulation": (plain.mlp, tuple, 4, {"loss": masked_loss, "accumulate": 2}),
    "compiled": (plain.mlp, tuple, 13, {"compile": True}),
}
OVERLAPPED = ["arrays", "branches", "own weight", "compiled"]


class Precision(paddle.metric.Precision):
    def compute(self, output, label):
        return output.argmax(1).astype("float32"), label


class OwnShare(plain.RowStream):
    """A stream that the user has sharded, unevenly: rank 0 may get nothing."""

    def __init__(self, counts):
        super().__init__(*DATA)
        self.counts = counts

    def __iter__(self):
        rank = paddle.distributed.get_rank()
        first = sum(self.counts[:rank])
        return iter(list(super().__iter__())[first : first + self.counts[rank]])


class StopOnLastRank(Callback):
    def on_step_end(self, state):
        if state.step == 3 and state.rank == state.world_size - 1:
            state.stop()


def scenarios(folder):
    results = {}
    for name, (build, kind, rows, options) in CASES.items():
        model = build()
        trainer = Trainer(model, clipped(model), **options)
        trainer.fit(kind(DATA), epochs=2, global_batch_size=rows, shuffle=False)
        results[name] = plain.weights(model)

    with patched(all_reduce, "can_overlap", lambda device: True):  # gloo stands in for NCCL
        for name in OVERLAPPED:
            build, kind, rows, options = CASES[name]
            model = build()
            trainer = Trainer(model, clipped(model), **options)
            trainer.fit(kind(DATA), epochs=2, global_batch_size=rows, shuffle=False)
            results[f"{name}, overlapped"] = plain.weights(model)

    model = plain.mlp(outputs=2)
    if trainer.rank:  # ranks need not start from the same weights
        model[0].bias.set_value(np.ones(8, "float32"))
    trainer = Trainer(model, clipped(model), metrics=["accuracy", "auc", Precision()])
    results["history"] = trainer.fit(BINARY, BINARY, epochs=2, global_batch_size=10)
    results["scores"] = trainer.predict(BINARY[0], batch_size=4)

    model = plain.mlp(nn.BatchNorm1D(8))
    trainer = Trainer(model)
    history = trainer.fit(plain.classes(48), DATA, batch_size=4)
    trainer.save(f"{folder}/{trainer.world_size}")
    results["batch norm"] = plain.weights(model), history[0], trainer.evaluate(DATA, 5)

    for counts in ([8, 12, 0], [0, 12, 1]) if trainer.world_size > 1 else ():
        model = plain.mlp()
        history = Trainer(model, clipped(model)).fit(OwnShare(counts), batch_size=4)
        results[f"own share {counts}"] = plain.weights(model), history[0]["step"]

    history = Trainer(plain.mlp(), callbacks=[StopOnLastRank()]).fit(DATA, epochs=9, batch_size=2)
    results["stopped at"] = history[-1]["step"]

    x = DATA[0].copy()
    x[17] = np.inf
    with pytest.raises(NonFiniteError) as raised:
        Trainer(plain.mlp()).fit((x, DATA[1]), global_batch_size=6, shuffle=False)
    results["error"] = str(raised.value)

    if trainer.world_size > 1:
        with pytest.raises(DataError) as raised:
            Trainer(plain.mlp()).fit(plain.classes(10 + trainer.rank))
        results["split arrays"] = str(raised.value)
    return results


@pytest.fixture(scope="module")
def saved():
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.fixture(scope="module", params=[1, 2, 3])
def ranks(request, saved):
    return jobs.call(scenarios, request.param, saved)


@pytest.mark.parametrize("name", [*CASES, *(f"{name}, overlapped" for name in OVERLAPPED)])
def test_every_rank_has_the_weights_of_the_plain_loop(ranks, name):
    build, _, rows, options = CASES[name.partition(",")[0]]
    model = build()
    loss = (lambda *pair: masked_loss(*pair)["loss"]) if "loss" in options else F.cross_entropy
    rows *= options.get("accumulate", 1)
    expected = plain.loop(model, clipped(model), DATA, rows, 2, loss)
    for results in ranks:
        plain.assert_close(results[name], expected)
        plain.assert_close(results[name], ranks[0][name], 0)


def test_shuffled_history_and_predictions_equal_one_process_and_scikit_learn(ranks):
    model = plain.mlp(outputs=2)
    trainer = Trainer(model, clipped(model), metrics=["accuracy", "auc", Precision()])
    expected = trainer.fit(BINARY, BINARY, epochs=2, global_batch_size=10)[-1]
    for results in ranks:
        entry, scores = results["history"][-1], results["scores"]
        assert entry == pytest.approx(expected, abs=1e-6)
        np.testing.assert_allclose(scores, model(paddle.to_tensor(BINARY[0])), atol=1e-5)
        assert entry["val_auc"] == pytest.approx(roc_auc_score(BINARY[1], np.diff(scores)))
        assert entry["val_precision"] == pytest.approx(precision_score(BINARY[1], scores.argmax(1)))


def test_batch_norm_gives_the_same_metrics_on_every_rank_and_from_the_saved_model(ranks, saved):
    trainer = Trainer(plain.mlp(nn.BatchNorm1D(8)))
    trainer.load(f"{saved}/{len(ranks)}")
    expected = trainer.evaluate(DATA)
    for results in ranks:
        weights, entry, evaluated = results["batch norm"]
        plain.assert_close(weights, plain.weights(trainer.model), 0)
        assert evaluated == pytest.approx(expected, abs=1e-6)
        assert entry["val_loss"] == pytest.approx(expected["loss"], abs=1e-6)


@pytest.mark.parametrize("counts", [[8, 12, 0], [0, 12, 1]])
def test_a_stream_that_shards_itself_unevenly_gives_each_row_once(ranks, counts):
    if len(ranks) == 1:
        pytest.skip("needs several ranks")
    model = plain.mlp()
    optimizer, starts = clipped(model), np.cumsum([0, *counts[: len(ranks)]])
    for step in range(3):
        shares = map(np.arange, starts[:-1], starts[1:])
        rows = np.concatenate([share[4 * step : 4 * step + 4] for share in shares])
        plain.loop(model, optimizer, (DATA[0][rows], DATA[1][rows]), len(rows))
    for results in ranks:
        weights, steps = results[f"own share {counts}"]
        assert steps == 3
        plain.assert_close(weights, plain.weights(model))


def test_arrays_that_the_script_has_split_are_refused(ranks):
    for results in ranks if len(ranks) > 1 else pytest.skip("needs several ranks"):
        assert "different numbers of rows: [10, 11" in results["split arrays"]


def test_one_rank_stops_all_at_the_same_step(ranks):
    assert {results["stopped at"] for results in ranks} == {3}


def test_a_non_finite_loss_on_one_rank_stops_all_and_names_the_step(ranks):
    assert all("at step 3" in results["error"] for results in ranks)
