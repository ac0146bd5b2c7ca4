"""What the tests of DataParallel's options share: small models, their data and a plain loop."""

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import SGD, Adam, AdamW, Lamb, Momentum, lr

from fleettrain import Callback, Trainer
from fleettrain.compat.optimizers.state import optimizer_state, scheduler_of
from fleettrain.core.weights import get_weights
from fleettrain.strategies import DataParallel

# The last batch has two rows, so one of three ranks has none.
ROWS, BATCH = 23, 7
X = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")
Y = np.random.default_rng(1).integers(3, size=ROWS)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(3)
        decay = paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(0.1))
        self.first, self.second = nn.Linear(4, 8, weight_attr=decay), nn.Linear(8, 3)
        self.unused = nn.Linear(2, 2)
        self.scale = self.create_parameter([], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        return self.second(self.first(x).tanh()) * self.scale


def clip():
    return nn.ClipGradByGlobalNorm(0.1)


OPTIMIZERS = {
    "sgd": lambda m: SGD(0.1, m.parameters()),
    "adam": lambda m: Adam(lr.StepDecay(0.02, 3, 0.5), parameters=m.parameters(), grad_clip=clip()),
    "momentum": lambda m: Momentum(0.1, parameters=m.parameters(), weight_decay=0.01),
    "lamb": lambda m: Lamb(0.02, parameters=m.parameters()),
    "groups": lambda m: AdamW(
        0.02,
        parameters=[
            {"params": m.first.parameters(), "learning_rate": 0.5, "beta1": 0.5},
            {"params": [*m.second.parameters(), m.scale], "weight_decay": 0.3},
        ],
        grad_clip=clip(),
    ),
    "one parameter": lambda m: Adam(0.02, parameters=[m.second.weight]),
}


def trainer_for(optimizer="adam", model=Net, callbacks=(), accumulate=1, **options):
    model = model()
    return Trainer(
        model,
        OPTIMIZERS[optimizer](model),
        strategy=DataParallel(**options),
        callbacks=callbacks,
        accumulate=accumulate,
        progress=False,
    )


def fit(trainer, val_data=None, epochs=2, data=(X, Y), **options):
    trainer.fit(data, val_data, epochs=epochs, global_batch_size=BATCH, shuffle=False, **options)
    return get_weights(trainer.model)


def batches(epochs=2):
    return [np.arange(at, min(at + BATCH, ROWS)) for at in range(0, ROWS, BATCH)] * epochs


def backward(model, rows, share=1.0):
    output = model(paddle.to_tensor(X[rows]))
    (nn.functional.cross_entropy(output, paddle.to_tensor(Y[rows])) * share).backward()


def update(optimizer):
    optimizer.step()
    optimizer.clear_grad()
    if scheduler := scheduler_of(optimizer):
        scheduler.step()


def plain_loop(optimizer="adam", model=Net, epochs=2):
    model = model()
    optimizer = OPTIMIZERS[optimizer](model)
    for rows in batches(epochs):
        backward(model, rows)
        update(optimizer)
    return get_weights(model)


def slots(trainer):
    return optimizer_state(trainer.optimizer, trainer.model)["slots"]


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_start(self, state):
        if state.step == self.step:
            raise InterruptedError
