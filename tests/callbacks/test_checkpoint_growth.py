"""What a checkpoint costs does not grow with the run, nor with a second save of a step."""

import copy
import random

import numpy as np
import paddle

from fleettrain import Callback, Trainer, storage
from fleettrain.callbacks import EMA, Checkpoint
from fleettrain.storage import Series, saves
from fleettrain.utils import tree
from tests import plain
from tests.callbacks import runs


def test_a_long_history_stays_out_of_the_manifest_and_resumes_whole(tmp_path):
    def fit(folder, epochs):
        model = plain.mlp()
        callbacks = [Checkpoint(folder)] if folder else []
        trainer = Trainer(model, plain.momentum(model), callbacks=callbacks, progress=False)
        return trainer.fit(plain.classes(8), epochs=epochs)

    def manifest_bytes():
        return max(path.stat().st_size for path in tmp_path.glob(f"*/{saves.MANIFEST}"))

    fit(tmp_path, 35)
    early = manifest_bytes()
    assert fit(tmp_path, 70) == fit(None, 70) == storage.read(tmp_path)[0]["progress"]["history"]
    assert manifest_bytes() < early + 100


def test_records_come_back_whatever_happened_to_them_between_saves(tmp_path):
    rng, series, history = random.Random(0), Series(tmp_path), []
    for step in range(1, 40):
        history += [{"step": step, "text": "a\nb\u2028" * 30, "pair": (1, None)} for _ in "ab"]
        entry = rng.choice([history[-1], history[-2], rng.choice(history)])
        entry["more"] = rng.choice([rng.random(), float("nan"), [1], np.arange(2)][: step // 9 + 1])
        if rng.random() < 0.1:
            del history[rng.randrange(len(history))]
        saved = {"progress": {"history": list(history)}, "run": {"finished": [None, *history]}}
        before = copy.deepcopy(saved)
        series.add(step, saved)
        np.testing.assert_equal(storage.read(tmp_path)[0], before)
        np.testing.assert_equal(saved, before)


def test_snapshots_of_one_step_share_what_validation_left_alone():
    class Held(Callback):
        trees = []

        def on_boundary(self, state):
            if state.step == runs.STEPS:
                self.trees.append(state.snapshot().tree)

        def on_results(self, state):
            bias = state.model[0].bias
            bias.set_value(paddle.ones_like(bias))

    runs.run(EMA(), Held(), epochs=2)
    first, last = Held.trees[0], Held.trees[-1]
    assert not first["progress"]["history"] and last["progress"]["history"]
    assert (last["training_model"].pop("0.bias") == 1).all()
    assert (first["training_model"].pop("0.bias") != 1).all()

    def arrays(saved):
        parts = saved["training_model"], saved["optimizer"]["slots"], saved["callbacks"]
        return [id(leaf) for leaf in tree.leaves(parts) if isinstance(leaf, np.ndarray)]

    assert arrays(first) == arrays(last)
    assert first["optimizer"]["slots"]["0.weight"]["beta1_pow_acc"] > 0.9 ** (runs.STEPS + 2)
