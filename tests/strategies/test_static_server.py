"""`Static` on Paddle's own parameter server, with real processes."""

import os
import signal
import time

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer

from fleettrain import Trainer
from fleettrain.callbacks import Callback, Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError
from fleettrain.models import MultiSlotCTR
from fleettrain.strategies import Static
from tests import jobs
from tests.strategies.ps_jobs import with_servers
from tests.strategies.static_cases import ON_FLEET, assert_close, options

needs_server = pytest.mark.skipif(not ON_FLEET, reason="Paddle 3 has no server of its own")
SLOTS, IDS = 4, 50


def clicks(rows, seed):
    """A click depends on the ids and on a dense feature, so both kinds of weights must learn."""
    random = np.random.default_rng(seed)
    effects = np.random.default_rng(0).normal(size=(SLOTS, IDS))
    dense, ids = random.normal(size=(rows, 2)), random.integers(0, IDS, (rows, SLOTS))
    logit = effects[np.arange(SLOTS), ids].sum(1) + 2 * dense[:, 0]
    return dense.astype("float32"), ids, (random.logistic(size=rows) < logit).astype("int64")


class WithEmbedding(MultiSlotCTR):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.embedding = nn.Embedding(SLOTS * IDS, self.embedding_dim, sparse=True)

    def forward(self, dense, ids):
        return super().forward(dense, ids + paddle.arange(SLOTS) * IDS)


def model_for(mode):
    paddle.seed(0)
    model = (WithEmbedding if mode == "geo" else MultiSlotCTR)(
        SLOTS, 2, embedding_dim=4, hidden=[16]
    )
    model.unused = nn.Linear(2, 2)
    return model


def trainer_for(mode, static=True, **arguments):
    model = model_for(mode)
    plain = optimizer.Adam(0.01, parameters=model.parameters())
    fleet_strategy = options(a_sync=True, a_sync_configs={"k_steps": 2}) if mode == "geo" else None
    strategy = Static(fleet_strategy) if static else None
    return Trainer(model, plain, strategy=strategy, progress=False, **arguments)


class EarlyChange(Callback):
    """How far the first steps moved a dense weight, before anything flushed the gradients."""

    def on_fit_start(self, state):
        self.first = state.model.deep[0].weight.numpy()

    def on_step_end(self, state):
        if state.step == 4:
            time.sleep(1)
        if state.step == 6:
            self.change = np.abs(state.model.deep[0].weight.numpy() - self.first).max()


def train(mode, folder, static=True):
    if os.environ.get("TRAINING_ROLE") == "PSERVER":
        time.sleep(2)  # the workers must wait for it
    trainer = trainer_for(mode, static, callbacks=[early := EarlyChange()])
    history = trainer.fit(clicks(6401, 1), clicks(2000, 2), epochs=3, global_batch_size=64)
    if static:
        trainer.save(folder)
        with pytest.raises(ConfigError, match="one call of fit"):
            trainer.fit(clicks(10, 1))
    return {
        "auc": history[-1]["val_auc"],
        "weights": get_weights(trainer.model),
        "early": early.change,
    }


@needs_server
@pytest.mark.parametrize("mode", ["async", "geo"])
def test_two_workers_learn_as_well_as_one_process(mode, tmp_path):
    folder = str(tmp_path / "saved")
    server, first, second = jobs.call(train, with_servers(1, 2), mode, folder)
    local = train(mode, None, static=False)
    assert server is None
    assert local["auc"] > 0.85
    assert first["auc"] == second["auc"] == pytest.approx(local["auc"], abs=0.02)
    assert_close(first["weights"], second["weights"], 0)
    assert first["early"] > 0 and second["early"] > 0

    alone = trainer_for(mode, static=False)
    alone.load(folder)
    assert alone.evaluate(clicks(2000, 2))["auc"] == pytest.approx(first["auc"])


class Announce(Callback):
    def on_step_end(self, state):
        print("training", flush=True)


def train_for_ever():
    trainer_for("async", callbacks=[Announce()]).fit(clicks(64, 1), max_steps=10**6)


@needs_server
def test_a_dead_server_ends_the_worker():
    variables = with_servers(1, 1, FLEETTRAIN_PEER_TIMEOUT="3")
    with jobs.started(jobs.command(train_for_ever), variables) as (server, worker):
        deadline = time.monotonic() + 120
        while "training\n" not in worker.output:
            assert worker.code is None and time.monotonic() < deadline, worker.output
            time.sleep(0.1)
        server.popen.send_signal(signal.SIGKILL)
        jobs.wait([worker], timeout=30, check=False)
        assert worker.code != 0


class Fail(Callback):
    def on_step_end(self, state):
        assert (state.rank, state.step) != (1, 3), "the script's own error"


def train_and_fail():
    trainer_for("async", callbacks=[Fail()]).fit(clicks(640, 1))


@needs_server
def test_an_error_on_one_worker_ends_the_whole_job():
    variables = with_servers(1, 2, FLEETTRAIN_PEER_TIMEOUT="10")
    _, first, second = jobs.run(jobs.command(train_and_fail), variables, timeout=90, check=False)
    assert second[0] and "the script's own error" in second[1]
    assert first[0] and "PeerError" in first[1]


def train_on_nan(mode):
    dense, ids, labels = clicks(8, 1)
    dense[-1] = np.nan  # a ReLU hides it from the loss
    trainer_for(mode).fit((dense, ids, labels), global_batch_size=4, shuffle=False)


@needs_server
@pytest.mark.parametrize("mode", ["async", "geo"])
def test_one_workers_non_finite_gradient_stops_all(mode):
    command = [*jobs.command(train_on_nan), mode]
    with jobs.started(command, with_servers(1, 2)) as (_, *workers):
        jobs.wait(workers, check=False)
        for worker in workers:
            assert worker.code and "gradients are not finite at step 2" in worker.output


@pytest.fixture
def as_worker(monkeypatch):
    """The refusals come before any connection."""
    for name, value in with_servers(1, 1)[1].items():
        monkeypatch.setenv(name, value)


def refusal(model, plain=None, fleet_strategy=None, **arguments):
    with pytest.raises(ConfigError, match="ParameterServer") as caught:
        Trainer(model, plain, strategy=Static(fleet_strategy), **arguments).fit(clicks(8, 1))
    return str(caught.value)


@needs_server
def test_what_the_server_would_get_wrong_is_refused(as_worker, tmp_path):
    model = model_for("async")
    own = {"parameters": model.parameters()}
    assert "sync mode" in refusal(model, None, options(a_sync=False))
    assert "ignore amp" in refusal(model, None, options(amp=True))
    assert "swap SGD for Adam" in refusal(model, optimizer.SGD(**own))
    assert "Momentum" in refusal(model, optimizer.Momentum(**own))
    assert "schedule" in refusal(model, optimizer.Adam(optimizer.lr.StepDecay(1, 1), **own))
    assert "weight decay" in refusal(model, optimizer.Adam(weight_decay=0.1, **own))
    assert "grad_clip" in refusal(model, optimizer.Adam(grad_clip=nn.ClipGradByNorm(1), **own))
    assert "Checkpoint" in refusal(model, callbacks=[Checkpoint(tmp_path)])
    assert "accumulate" in refusal(model, accumulate=2)
    assert "for geo" in refusal(model, None, options(a_sync_configs={"k_steps": 4}))
    assert "needs a SparseEmbedding" in refusal(model_for("geo"))


@pytest.mark.skipif(ON_FLEET, reason="Paddle 2.6 has the server")
def test_paddle_3_points_to_our_server(as_worker):
    assert "no parameter server of its own" in refusal(model_for("async"))


def test_the_same_script_runs_as_one_process(capsys):
    trainers = [trainer_for("async", static) for static in (True, False)]
    first, second = (trainer.fit(clicks(100, 1)) for trainer in trainers)
    assert first == second
    assert "uses the dynamic graph" in "".join(capsys.readouterr())
