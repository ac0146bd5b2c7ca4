import numpy as np
import pytest

from fleettrain import Callback, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.weights import get_weights, set_weights
from fleettrain.errors import ConfigError, NonFiniteError
from fleettrain.models import DeepFM
from fleettrain.strategies import DataParallel
from tests import jobs
from tests.strategies import options as o

EVERY = 3


def reference(ranks, also_after=(), skipped=(), epochs=2):
    """Train a model for each rank, and average them by the rows that each has seen."""
    models = [o.Net() for _ in range(ranks)]
    optimizers = [o.OPTIMIZERS["adam"](model) for model in models]
    seen = np.zeros(ranks)
    for step, rows in enumerate(o.batches(epochs), 1):
        for rank, share in enumerate(np.array_split(rows, ranks) if step not in skipped else ()):
            if len(share):
                o.backward(models[rank], share)
                o.update(optimizers[rank])
            else:
                o.scheduler_of(optimizers[rank]).step()
            seen[rank] += len(share)
        if step % EVERY == 0 or step in also_after or step == len(o.batches(epochs)):
            weights = [get_weights(model) for model in models]
            mean = {n: np.average([w[n] for w in weights], 0, seen) for n in weights[0]}
            for model in models:
                set_weights(model, mean)
            seen[:] = 0
    return mean


class Overflow(Callback):
    """As AMP does it: one rank finds an overflow, and all skip."""

    def on_gradients(self, state):
        if state.group.sum([state.step == 2 and state.rank == 1])[0]:
            state.skip_update()


class Poison(Callback):
    def on_gradients(self, state):
        if state.step == 2 and state.rank == 1:
            state.gradients()[0].scale_(np.nan)


def local(*callbacks, optimizer="adam", steps=EVERY):
    return o.trainer_for(optimizer, callbacks=callbacks, local_sgd_steps=steps)


def three_ranks(folder):
    trainer = local()
    results = {"plain": o.fit(trainer), "slots": o.slots(trainer)["first.weight"]}
    trainer = local()
    results["validated"] = o.fit(trainer, (o.X, o.Y))
    results["losses"] = [entry["val_loss"] for entry in trainer.state.history]
    results["every step"] = o.fit(local(optimizer="sgd", steps=1))
    results["skipped"] = o.fit(local(Overflow()))

    for step in (3, 4, 5):
        with pytest.raises(InterruptedError):
            o.fit(local(Checkpoint(f"{folder}/{step}", 1), o.Crash(step)), (o.X, o.Y))
        results[f"resumed at {step}"] = o.fit(
            local(Checkpoint(f"{folder}/{step}", 1), o.Crash(0)), (o.X, o.Y)
        )
    with pytest.raises(InterruptedError):
        o.fit(local(Checkpoint(f"{folder}/three", 1), o.Crash(4)))
    results["from one"] = o.fit(
        local(Checkpoint(f"{folder}/one"), o.Crash(0), optimizer="sgd", steps=1)
    )

    x = o.X.copy()
    x[13] = np.nan  # the last rank's, in the second step
    with pytest.raises(NonFiniteError, match="at step 2"):
        o.fit(local(), data=(x, o.Y))
    with pytest.raises(NonFiniteError, match="gradients are not finite at step 3"):
        o.fit(local(Poison()))
    with pytest.raises(ConfigError, match="geo"):
        Trainer(DeepFM(), strategy=DataParallel(local_sgd_steps=2))
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("local_sgd")


@pytest.fixture(scope="module")
def ranks(folder):
    with pytest.raises(InterruptedError):
        o.fit(local(Checkpoint(folder / "one", 1), o.Crash(2), optimizer="sgd"))
    return jobs.call(three_ranks, 3, str(folder))


def test_equals_the_reference(ranks):
    expected = reference(3)
    assert np.abs(expected["first.weight"] - o.plain_loop()["first.weight"]).max() > 1e-3
    for rank in ranks:
        o.assert_close(rank["plain"], expected)


def test_averages_before_validation(ranks):
    o.assert_close(ranks[0]["validated"], reference(3, also_after=[4]))
    assert ranks[0]["losses"] == ranks[2]["losses"]


def test_averaging_sgd_at_every_step_is_one_big_batch(ranks):
    o.assert_close(ranks[1]["every step"], o.plain_loop("sgd"))


def test_ranks_skip_together(ranks):
    o.assert_close(ranks[2]["skipped"], reference(3, skipped=[3]))


@pytest.mark.parametrize("step", [3, 4, 5])
def test_checkpoints_and_resuming_change_nothing(ranks, step):
    o.assert_close(ranks[1][f"resumed at {step}"], ranks[1]["validated"], 0)


def test_resumes_on_another_world_size(ranks, folder):
    o.assert_close(ranks[2]["from one"], o.plain_loop("sgd"))
    trainer = local(Checkpoint(folder / "three"), o.Crash(0))
    o.assert_close(o.fit(trainer, max_steps=4), reference(3, epochs=1))
    assert o.slots(trainer)["first.weight"]["beta1_pow_acc"] == pytest.approx(0.9**5)


def test_ranks_end_with_the_same_optimizer_state(ranks):
    o.assert_close(ranks[2]["slots"], ranks[0]["slots"], 0)
