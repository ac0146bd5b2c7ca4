"""A small run with everything that a resume can get wrong: dropout, BatchNorm, Adam, a schedule."""

import numpy as np
import paddle
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.core.weights import get_weights

_rng = np.random.default_rng(0)
X = _rng.normal(size=(60, 6)).astype("float32")
Y = (X[:, 0] + X[:, 1] > 0).astype("int64")
TRAIN, VALID = (X[:38], Y[:38]), (X[38:], Y[38:])
STEPS = 5  # in an epoch


class Block(nn.Sequential):
    def __init__(self, width, noisy):
        noise = [nn.BatchNorm1D(width), nn.Dropout(0.3)] if noisy else []
        super().__init__(nn.Linear(width, width), *noise, nn.Tanh())


class Model(nn.Sequential):
    recompute_layers = (Block,)

    def __init__(self, width=8, noisy=True):
        paddle.seed(0)
        blocks = [Block(width, noisy) for _ in range(2)]
        super().__init__(nn.Linear(6, width), *blocks, nn.Linear(width, 2))


class Crashed(Exception):
    pass


class At(Callback):
    """Calls `action(state)` at the end of one step. By default, it crashes."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_step_end(self, state):
        if state.step == self.step:
            if self.action is None:
                raise Crashed
            self.action(state)


class Steps(Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, state):
        self.seen.append(state.step)


def trainer(*callbacks, model=None, decay=0.95, **options):
    model = Model() if model is None else model
    rate = paddle.optimizer.lr.ExponentialDecay(0.02, decay)
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    options = {"progress": False, "device": "cpu", **options}
    return Trainer(model, optimizer, callbacks=callbacks, **options)


def fit(trainer, epochs=3, **options):
    """Train, and return the weights and the history."""
    history = trainer.fit(TRAIN, VALID, epochs=epochs, global_batch_size=8, **options)
    return {"weights": get_weights(trainer.model), "history": history}


def run(*callbacks, **options):
    return fit(trainer(*callbacks), **options)
