import numpy as np
import paddle
import pytest

from fleettrain import Callback, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError
from fleettrain.models import DeepFM
from fleettrain.strategies import DataParallel
from tests import jobs
from tests.strategies import options as o
from tests.strategies.ps_jobs import colocated


class Holdings(Callback):
    def on_step_end(self, state):
        self.paths = list(o.slots(state))


def sharded(*arguments, **options):
    return o.trainer_for(*arguments, shard_optimizer=True, **options)


def clicks(**options):
    paddle.seed(0)
    model = DeepFM(2, 4, embedding_dim=3, hidden=[5])
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters(), grad_clip=o.clip())
    trainer = Trainer(model, optimizer, strategy=DataParallel(**options), progress=False)
    weights = o.fit(trainer, data=(o.X, np.arange(2 * o.ROWS).reshape(-1, 2) % 9, o.Y % 2))
    return {**weights, "table": model.embedding.rows()[1]}


def three_ranks(folder):
    results = {name: o.fit(sharded(name)) for name in o.OPTIMIZERS}

    trainer = sharded(callbacks=[holdings := Holdings()])
    o.fit(trainer, epochs=1)
    results["two fits"] = o.fit(trainer, epochs=1)
    results["held"] = holdings.paths
    for rows in o.batches(1):
        o.backward(trainer.model, rows)
        o.update(trainer.optimizer)
    results["by hand"] = get_weights(trainer.model)

    with pytest.raises(InterruptedError):
        o.fit(sharded(callbacks=[Checkpoint(f"{folder}/sharded", 1), o.Crash(5)]))
    trainer = sharded(callbacks=[Checkpoint(f"{folder}/plain"), holdings := Holdings()])
    results["resumed"], results["held after resuming"] = o.fit(trainer), holdings.paths

    results["tables"] = clicks(shard_optimizer=True)
    model = o.Net()
    search = paddle.optimizer.LBFGS(parameters=model.parameters())
    with pytest.raises(ConfigError, match="LBFGS cannot be split"):
        o.fit(Trainer(model, search, strategy=DataParallel(shard_optimizer=True), progress=False))
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def ranks(folder):
    with pytest.raises(InterruptedError):
        o.fit(o.trainer_for(callbacks=[Checkpoint(folder / "plain", 1), o.Crash(3)]))
    return jobs.call(three_ranks, colocated(3), str(folder))


@pytest.mark.parametrize("optimizer", o.OPTIMIZERS)
def test_equals_a_plain_loop(ranks, optimizer):
    expected = o.plain_loop(optimizer)
    for rank in ranks:
        o.assert_close(rank[optimizer], expected)


@pytest.mark.parametrize("when", ["held", "held after resuming"])
def test_each_parameter_has_state_on_one_rank(ranks, when):
    assert all(rank[when] for rank in ranks)
    held = sorted(path for rank in ranks for path in rank[when])
    assert held == ["first.bias", "first.weight", "scale", "second.bias", "second.weight"]


def test_the_optimizer_carries_on_after_fit(ranks):
    for rank in ranks:
        o.assert_close(rank["two fits"], o.plain_loop())
        o.assert_close(rank["by hand"], o.plain_loop(epochs=3))


def test_checkpoints_move_between_world_sizes(ranks, folder):
    expected = o.plain_loop()
    o.assert_close(ranks[2]["resumed"], expected)
    # Starting over would crash again.
    trainer = o.trainer_for(callbacks=[Checkpoint(folder / "sharded"), o.Crash(2)])
    o.assert_close(o.fit(trainer), expected)


def test_with_sparse_tables(ranks):
    o.assert_close(ranks[1]["tables"], clicks())


@pytest.mark.parametrize("option", ["shard_optimizer", "local_sgd_steps", "sync_batch_norm"])
def test_an_option_runs_as_one_process(option):
    options = {option: 3 if option == "local_sgd_steps" else True}
    o.assert_close(o.fit(o.trainer_for(**options)), o.plain_loop())
    o.assert_close(clicks(**options), clicks(), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"local_sgd_steps": 0},
        {"local_sgd_steps": 2.5},
        {"local_sgd_steps": 2, "shard_optimizer": True},
        {"local_sgd_steps": 2, "sync_batch_norm": True},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ConfigError, match="local_sgd_steps"):
        DataParallel(**options)
