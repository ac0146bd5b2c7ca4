import numpy as np
import pytest

from fleettrain import Callback, storage
from fleettrain.callbacks import EMA, Checkpoint
from fleettrain.core.weights import get_weights, set_weights
from tests.callbacks import runs


class Record(Callback):
    def __init__(self):
        self.weights = []

    def on_step_end(self, state):
        self.weights.append(get_weights(state.model))


@pytest.mark.parametrize("warmup", [True, False])
def test_the_average_is_evaluated_and_saved(tmp_path, warmup):
    trainer = runs.trainer(
        EMA(0.6, warmup=warmup), record := Record(), Checkpoint(tmp_path / "run")
    )
    expected = get_weights(trainer.model)
    runs.fit(trainer, epochs=1)
    history = runs.fit(trainer, epochs=2)["history"]
    for count, weights in enumerate(record.weights, 1):
        decay = min(0.6, (1 + count) / (10 + count)) if warmup else 0.6
        expected = {name: decay * expected[name] + (1 - decay) * w for name, w in weights.items()}

    trainer.save(tmp_path / "model")
    for folder in ("model", "run"):
        for name, weight in storage.read(tmp_path / folder)[0]["model"].items():
            np.testing.assert_allclose(weight, expected[name], atol=1e-6)
    np.testing.assert_equal(get_weights(trainer.model), record.weights[-1])
    plain = runs.trainer()
    set_weights(plain.model, expected)
    assert history[-1]["val_loss"] == pytest.approx(plain.evaluate(runs.VALID)["loss"], abs=1e-6)


def test_weights_loaded_after_fit_replace_the_average(tmp_path):
    untrained, trainer = runs.trainer(), runs.trainer(EMA())
    untrained.save(tmp_path)
    runs.fit(trainer, epochs=1)
    trainer.load(tmp_path)
    np.testing.assert_equal(trainer.predict(runs.X), untrained.predict(runs.X))


def test_added_on_resume_it_starts_from_the_restored_weights(tmp_path):
    trained = runs.run(Checkpoint(tmp_path), epochs=1)["weights"]
    runs.run(ema := EMA(), Checkpoint(tmp_path), epochs=1)
    np.testing.assert_equal({name: a.numpy() for name, a in ema.averages.items()}, trained)
