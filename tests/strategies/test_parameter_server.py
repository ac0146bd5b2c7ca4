"""One script in one process, on two co-located workers, and on two servers with three workers."""

import gc
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from examples.ctr import write_click_log
from fleettrain import Callback, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.data import Criteo
from fleettrain.errors import ConfigError, NonFiniteError
from fleettrain.models import DeepFM, MultiSlotCTR, SparseEmbedding, Word2Vec
from fleettrain.strategies import DataParallel, ParameterServer
from tests import jobs
from tests.sparse.test_learning import LossScale
from tests.sparse.towers import Towers, assert_close, plain_loop, rows
from tests.strategies import ps_jobs

LAUNCHES = {
    "colocated": lambda: ps_jobs.colocated(2),
    "servers": lambda: ps_jobs.with_servers(2, 3),
}


def everything(model):
    ids, weights = model.embedding.rows()
    return {**get_weights(model), "ids": ids, "rows": weights}


def clicks(kind=DeepFM, rate=0.01, **options):
    paddle.seed(0)
    model = kind(embedding_dim=4, hidden=(8,))
    # With a tiny epsilon, Adam would blow the rounding of a near-zero gradient up to a whole step.
    optimizer = paddle.optimizer.Adam(rate, epsilon=1e-5, parameters=model.parameters())
    return Trainer(model, optimizer, progress=False, **options)


def fit_twice(folder, name):
    """The last batch has one row, so some workers have none."""
    data, trainer = Criteo(folder / "few"), clicks(strategy=DataParallel())
    trainer.fit(data, data, global_batch_size=50)
    rows_before = trainer.model.embedding.num_rows
    metrics = trainer.evaluate(Criteo(folder / "val"), 500)
    assert trainer.model.embedding.num_rows == rows_before
    trainer.predict(data)
    trainer.fit(data, global_batch_size=50)
    trainer.save(folder / f"saved-{name}")
    predicted = trainer.predict(data)
    return {**everything(trainer.model), **metrics, "predicted": predicted}


def momentum(model):
    rate, clip = paddle.optimizer.lr.ExponentialDecay(0.1, 0.7), nn.ClipGradByGlobalNorm(0.2)
    return paddle.optimizer.Momentum(rate, parameters=model.parameters(), grad_clip=clip), rate


def taken_over():
    model, scale = Towers(True), LossScale(overflow_at=0)
    trainer = Trainer(model, momentum(model)[0], accumulate=2, callbacks=[scale], progress=False)
    trainer.fit(rows(), global_batch_size=4, shuffle=False)
    return get_weights(model)


def nothing_dense():
    rng = np.random.default_rng(0)
    data = rng.integers(9, size=31), rng.integers(9, size=(31, 2)), rng.integers(2, size=(31, 2))
    model = Word2Vec(4)
    optimizer = paddle.optimizer.SGD(5.0, model.parameters())
    Trainer(model, optimizer, progress=False).fit(data, global_batch_size=10)
    model.words.prune(min_count=3)
    return dict(zip(("ids", "rows"), model.words.rows(), strict=True))


def resumed(folder, name, steps, mode="sync"):
    callbacks = [Checkpoint(folder / name, every_steps=2)]
    trainer = clicks(callbacks=callbacks, strategy=ParameterServer(mode))
    trainer.fit(Criteo(folder / "few"), max_steps=steps, global_batch_size=50)
    return everything(trainer.model)


class Lopsided(paddle.io.IterableDataset):
    """The first worker has no rows, and each of the others more than the one before."""

    sharded = True

    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return zip(*rows(13 * self.rank), strict=True)


class SlowStopper(Callback):
    def on_step_end(self, state):
        if state.rank == 1:
            time.sleep(0.02)
            if state.step == 12:
                state.stop()


def unsynchronized(folder, name, mode):
    found = {}
    options = {"delay_compensation": 0.5} if mode == "async" else {"geo_steps": 3}
    trainer = clicks(MultiSlotCTR, strategy=ParameterServer(mode, **options))
    trainer.fit(Criteo(folder / "many"), global_batch_size=384)
    found["auc"] = trainer.evaluate(Criteo(folder / "val"), 500)["auc"]
    found["weights"] = everything(trainer.model)

    model = Towers(True)
    trainer = Trainer(model, momentum(model)[0], strategy=ParameterServer(mode), progress=False)
    found["history"] = trainer.fit(Lopsided(trainer.rank), rows(), epochs=2, batch_size=4)
    found["towers"], found["rate"] = get_weights(model), trainer.optimizer.get_lr()

    callbacks = [SlowStopper(), Checkpoint(folder / f"{name}-{mode}", every_steps=5)]
    trainer = clicks(strategy=ParameterServer(mode), callbacks=callbacks)
    trainer.fit(Criteo(folder / "many"), global_batch_size=12)
    found["summed"] = summed(mode)
    found["stopped_at"], found["stopped"] = trainer.state.step, everything(trainer.model)
    return found


class Slope(nn.Layer):
    """Its gradients do not depend on the weights, and so not on timing."""

    def __init__(self):
        super().__init__()
        self.embedding = SparseEmbedding(1, init_scale=0)
        self.bias = self.create_parameter([1], is_bias=True)

    def training_step(self, batch):
        return (self.embedding(batch[0]).flatten() + self.bias).sum()


def summed(mode):
    """How far 24 rows of one id move the bias and that id's row, and the loss after it."""
    model, data = Slope(), (np.zeros(24, "int64"),)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters())
    trainer = Trainer(model, optimizer, strategy=ParameterServer(mode), progress=False)
    (entry,) = trainer.fit(data, data, global_batch_size=6)
    return -model.bias.item(), -model.embedding.rows()[1].item(), -entry["val_loss"]


def loaded(folder, name):
    """From the checkpoint of one process: with its optimizer's state, and into a wider model."""
    data, trainer = Criteo(folder / "few"), clicks()
    if name == "local":
        clicks(callbacks=[Checkpoint(folder / "base")]).fit(data, max_steps=2)
    trainer.load(folder / "base", optimizer=True)
    trainer.fit(data, max_steps=2, global_batch_size=50)
    paddle.seed(1)
    wider = Trainer(DeepFM(embedding_dim=4, hidden=(9,)), progress=False)
    wider.load(folder / "base", strict=False)
    return everything(trainer.model), everything(wider.model)


def refusal():
    model = Towers(True)
    optimizer = paddle.optimizer.RMSProp(0.1, parameters=model.parameters())
    with pytest.raises(ConfigError) as error:
        Trainer(model, optimizer, progress=False).fit(rows())
    return str(error.value)


class Root(nn.Layer):
    """At an offset of 0 the loss is finite, and only the table's gradient is not."""

    def __init__(self):
        super().__init__()
        self.embedding = SparseEmbedding(1, init_scale=0)

    def training_step(self, batch):
        return (self.embedding(batch[0]).flatten() + batch[1]).sqrt().mean()


def poisoned_table():
    model, offsets = Root(), np.float32([1] * 11 + [0])
    with pytest.raises(NonFiniteError) as error:
        trainer = Trainer(model, progress=False)
        trainer.fit((np.arange(12), offsets), global_batch_size=6, shuffle=False)
    return str(error.value), model.embedding.rows()[0]


def script(folder, name):
    folder = Path(folder)
    found = {"twice": fit_twice(folder, name), "towers": taken_over(), "words": nothing_dense()}
    found["poisoned"] = poisoned_table()
    found["with optimizer"], found["what fits"] = loaded(folder, name)
    gc.collect()  # so that the servers drop those tables
    # Each launch goes on from the checkpoint of the one before.
    found["resumed"] = resumed(folder, "relay", {"local": 2, "colocated": 4, "servers": 6}[name])
    if name != "local":
        found["refusal"] = refusal()
        found.update({mode: unsynchronized(folder, name, mode) for mode in ("async", "geo")})
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for seed, (name, count) in enumerate({"few": 401, "val": 3000, "many": 50_000}.items()):
        write_click_log(folder / name, count, seed)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    found = {"local": script(folder, "local")}
    for name, variables in LAUNCHES.items():
        found[name] = [r for r in jobs.call(script, variables(), str(folder), name) if r]
    return found


@pytest.fixture(params=LAUNCHES)
def launch(request):
    return request.param


@pytest.mark.parametrize("part", ["twice", "towers", "words", "with optimizer", "what fits"])
def test_sync_equals_one_process_on_every_worker(results, launch, part):
    assert len(results[launch]) == {"colocated": 2, "servers": 3}[launch]
    for worker in results[launch]:
        assert np.array_equal(worker[part].get("ids"), results["local"][part].get("ids"))
        assert_close(worker[part], results["local"][part])


def test_clipping_accumulation_and_one_workers_overflow_equal_a_plain_loop(results, launch):
    dense = Towers(False)
    optimizer, rate = momentum(dense)
    expected = plain_loop(dense, optimizer, [field[8:] for field in rows()], 8, scheduler=rate)
    assert_close(results[launch][-1]["towers"], expected)


def test_a_saved_model_loads_in_one_process_and_predicts_the_same(results, launch, folder):
    trainer = clicks()
    trainer.load(folder / f"saved-{launch}")
    predicted = trainer.predict(Criteo(folder / "few"))
    np.testing.assert_allclose(predicted, results[launch][0]["twice"]["predicted"], atol=1e-6)


def test_a_checkpoint_resumes_under_each_other_launch(results, folder):
    assert_close(resumed(folder, "relay", 8), resumed(folder, "unbroken", 8))


def test_a_tables_infinite_gradient_on_one_worker_stops_all_and_is_not_applied(results, launch):
    for found in [results["local"], *results[launch]]:
        message, ids = found["poisoned"]
        assert "gradients are not finite at step 2" in message
        assert ids.tolist() == list(range(6))


def test_an_optimizer_that_servers_cannot_run_is_refused_by_name(results, launch):
    assert all("RMSProp" in worker["refusal"] for worker in results[launch])


@pytest.mark.parametrize("mode", ["async", "geo"])
class TestUnsynchronized:
    def test_it_learns_and_every_worker_ends_with_the_same_model(self, results, launch, mode):
        first, *others = (worker[mode] for worker in results[launch])
        assert first["auc"] > 0.7
        for other in others:
            assert_close(other["weights"], first["weights"], 0)

    def test_unequal_data_ends_with_equal_weights_and_learning_rates(self, results, launch, mode):
        first, *others = (worker[mode] for worker in results[launch])
        steps = -(-13 * len(others) // 4)
        assert [entry["step"] for entry in first["history"]] == [steps, 2 * steps]
        assert first["rate"] == pytest.approx(0.1 * 0.7 ** (2 * steps))
        untrained = get_weights(Towers(True))
        assert not any(np.array_equal(first["towers"][n], untrained[n]) for n in untrained)
        for other in others:
            assert (other["history"], other["rate"]) == (first["history"], first["rate"])
            assert_close(other["towers"], first["towers"], 0)

    def test_a_summed_loss_adds_up_over_the_workers(self, results, launch, mode):
        # In geo, a change is divided only by the workers that have got in between.
        most = 24 * (len(results[launch]) if mode == "geo" else 1)
        for bias, row, loss in (worker[mode]["summed"] for worker in results[launch]):
            assert 23.99 < bias < most + 0.01 and 23.99 < row < most + 0.01
            assert loss == pytest.approx(24 * (bias + row))

    def test_a_stop_is_saved_at_one_step_and_resumes_locally(self, results, launch, mode, folder):
        (step,) = {worker[mode]["stopped_at"] for worker in results[launch]}
        assert 12 <= step <= 16  # one past the furthest, who may wait at the checkpoint of 15
        trainer = clicks(callbacks=[Checkpoint(folder / f"{launch}-{mode}")])
        trainer.fit(Criteo(folder / "many"), max_steps=step, global_batch_size=12)
        assert_close(everything(trainer.model), results[launch][0][mode]["stopped"], 0)


def alone_against_servers(folder):
    """With one worker nothing is stale, so both modes must give what the optimizer gives."""
    folder, found = Path(folder), []
    for mode in ("async", "geo"):
        resumed(folder, f"alone-{mode}", 3, "sync")
        resumed(folder, f"alone-{mode}", 6, mode)
        model = Towers(True)
        trainer = Trainer(model, momentum(model)[0], strategy=ParameterServer(mode), progress=False)
        for _ in range(2):
            trainer.fit(rows(), batch_size=8, shuffle=False)
        found.append(get_weights(model))
    return found


def test_optimizer_state_moves_to_the_servers_and_back(folder):
    *_, found = jobs.call(alone_against_servers, ps_jobs.with_servers(1, 1), str(folder))
    dense = Towers(False)
    optimizer, rate = momentum(dense)
    expected = plain_loop(dense, optimizer, rows(), 8, 2, rate)
    for mode, towers in zip(("async", "geo"), found, strict=True):
        assert_close(towers, expected)
        assert_close(resumed(folder, f"alone-{mode}", 8), resumed(folder, "unbroken", 8))


def test_any_mode_is_plain_training_in_one_process(folder):
    assert_close(resumed(folder, "plain", 2, "geo"), resumed(folder, "plain-too", 2), 0)


def test_a_subclass_of_the_options_trains_tables_too(folder):
    losses = []
    for strategy in (None, type("Mine", (DataParallel,), {})()):
        trainer = clicks(strategy=strategy)
        losses.append(trainer.fit(Criteo(folder / "few"), batch_size=50)[0]["loss"])
        assert trainer.model.embedding.num_rows > 0
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    "options", [{"mode": "asynch"}, {"geo_steps": 0}, {"delay_compensation": 1.0}]
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        ParameterServer(**options)
