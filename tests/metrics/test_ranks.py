"""Losses and metrics are the same on one, two and three ranks, and through a resume."""

import numpy as np
import pytest
from sklearn import metrics as reference

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from tests import jobs, plain
from tests.callbacks import test_mixup
from tests.callbacks.runs import At, Crashed
from tests.core import losses
from tests.metrics import test_built_in, test_scalars
from tests.metrics.test_functions import f1

NAMES = ["default", "both", "masked", "two heads", "columns", "summed"]
X, Y = plain.classes(20)


def scenarios(folder):
    # In micro-batches of 4, the last has one row, so other ranks have none.
    results = {name: losses.found(name, 4, 4) for name in NAMES}
    results["one batch"] = losses.found("summed", 1, losses.ROWS)
    for callbacks in [At(2)], []:
        model = plain.mlp()
        callbacks = [Checkpoint(folder, every_steps=1), *callbacks]
        trainer = Trainer(model, plain.momentum(model, 0.0), metrics=[f1], callbacks=callbacks)
        try:
            results["history"] = trainer.fit((X, Y), (X[:1], Y[:1]), global_batch_size=6)
        except Crashed:
            results["crashed"] = True
    test_scalars.on_any_number_of_ranks(f"{folder}-scalars")
    test_built_in.on_any_number_of_ranks(f"{folder}-built-in")
    results["mixed"] = test_mixup.trained(weighted=True)
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_number_of_ranks_gives_one_big_batch(ranks, tmp_path):
    folder = str(tmp_path / "run")
    everyone = [scenarios(folder)] if ranks == 1 else jobs.call(scenarios, ranks, folder)
    guess = Trainer(plain.mlp()).predict(X).argmax(1)
    for results in everyone:
        for name in NAMES:
            losses.assert_same(results[name], losses.expected(name))
        losses.assert_same(results["one batch"], losses.expected("summed"))
        plain.assert_close(results["mixed"], test_mixup.trained(weighted=True))
        (entry,) = results["history"]
        assert results["crashed"]
        assert entry["f1"] == pytest.approx(reference.f1_score(Y, guess, average="macro"))
        assert entry["val_f1"] == np.equal(guess[0], Y[0])
