"""`Static` on two real ranks."""

import numpy as np
import pytest
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint, Recompute
from fleettrain.core.weights import get_weights, set_weights
from fleettrain.errors import NonFiniteError
from fleettrain.strategies import Static
from tests import jobs
from tests.strategies import static_cases as cases
from tests.strategies.static_cases import (
    BATCH,
    CASES,
    ON_FLEET,
    ROWS,
    X,
    Y,
    assert_close,
    mlp,
    needs_fleet,
)


def local_sgd():
    return cases.options(localsgd=True, localsgd_configs={"k_steps": 3, "begin_step": 1})


def two_ranks(folder):
    results = {name: run() for name, (run, _) in CASES.items()}
    if ON_FLEET:
        results["local sgd"] = cases.fit(mlp(), cases.momentum, fleet_strategy=local_sgd())
        results["recompute"] = cases.fit(mlp(), cases.sgd, callbacks=[Recompute("2")])
    cases.fit(mlp(), cases.adam, epochs=1, callbacks=[Checkpoint(folder)])

    # The only row is on one rank, so the other has never seen a batch.
    model = mlp(nn.BatchNorm1D(8, use_global_stats=True))
    results["one row"] = cases.fit(model, cases.sgd, (X[:1], Y[:1]), epochs=1)

    model, spoiled = mlp(), X.copy()
    spoiled[2 * BATCH - 1] = np.nan
    trainer = Trainer(model, cases.sgd(model), strategy=Static(), progress=False)
    with pytest.raises(NonFiniteError, match="step 2"):
        trainer.fit((spoiled, Y), global_batch_size=BATCH, shuffle=False)
    results["nan"] = {"weights": get_weights(model)}
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("static"))


@pytest.fixture(scope="module")
def ranks(folder):
    return jobs.call(two_ranks, 2, folder)


def one_step(model, rows):
    cases.loss_on(model, rows).backward()
    cases.sgd(model).step()
    return get_weights(model)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_a_plain_loop(ranks, name):
    expected = CASES[name][1]()
    for rank in ranks:
        assert_close(rank[name]["weights"], expected)
    assert ranks[0][name]["history"] == ranks[1][name]["history"]


def test_metrics_equal_those_of_one_dynamic_process(ranks):
    model = mlp()
    trainer = Trainer(model, cases.sgd(model), progress=False)
    history = trainer.fit((X, Y), epochs=2, batch_size=BATCH, shuffle=False)
    assert ranks[0]["sgd"]["history"] == [pytest.approx(epoch) for epoch in history]


def test_a_rank_needs_no_rows_at_all(ranks):
    expected = one_step(mlp(nn.BatchNorm1D(8, use_global_stats=True)), slice(1))
    for rank in ranks:
        assert_close(rank["one row"]["weights"], expected)


def test_nan_on_one_rank_stops_both_before_the_update(ranks):
    for rank in ranks:
        assert_close(rank["nan"]["weights"], one_step(mlp(), slice(BATCH)))


def test_their_checkpoint_resumes_in_one_dynamic_process(ranks, folder):
    model = mlp()
    trainer = Trainer(model, cases.adam(model), callbacks=[Checkpoint(folder)], progress=False)
    history = trainer.fit((X, Y), epochs=2, batch_size=BATCH, shuffle=False)
    assert_close(get_weights(model), cases.plain_loop(mlp(), cases.adam))
    assert [epoch["step"] for epoch in history] == [4, 8]


@needs_fleet
def test_recompute_changes_no_result(ranks):
    assert_close(ranks[1]["recompute"]["weights"], cases.plain_loop(mlp(), cases.sgd))


@needs_fleet
def test_local_sgd_equals_two_models_averaged_by_hand(ranks):
    models = [mlp(), mlp()]
    optimizers = [cases.momentum(model) for model in models]
    for step, start in enumerate(list(range(0, ROWS, BATCH)) * 2, 1):
        rows = np.arange(start, min(start + BATCH, ROWS))
        for model, optimizer, own in zip(models, optimizers, np.array_split(rows, 2), strict=True):
            share = 2 * len(own) / len(rows)
            (cases.loss_on(model, own if len(own) else rows) * share).backward()
            optimizer.step()
            optimizer.clear_grad()
        if step in (1, 4, 7, 8):  # the first step, every third after it, and the end
            first, second = map(get_weights, models)
            for model in models:
                set_weights(model, {name: (first[name] + second[name]) / 2 for name in first})
    for rank in ranks:
        assert_close(rank["local sgd"]["weights"], get_weights(models[0]))
    with pytest.raises(AssertionError):
        assert_close(get_weights(models[0]), cases.plain_loop(mlp(), cases.momentum), 1e-3)
