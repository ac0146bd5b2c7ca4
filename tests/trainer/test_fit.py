import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.nn import functional as F
from paddle.optimizer import lr

from fleettrain import Callback, Trainer
from fleettrain.errors import NonFiniteError
from fleettrain.strategies import Static
from tests import plain

DATA = plain.classes()


def fit(model, opt=None, data=DATA, *, epochs=2, batch_size=10, **options):
    trainer = Trainer(model, opt, progress=False, **options)
    trainer.fit(data, epochs=epochs, batch_size=batch_size, shuffle=False)
    return plain.weights(model)


def groups(model):
    return [
        {"params": model[0].parameters(), "learning_rate": 0.3, "weight_decay": 0.1},
        {"params": model[2].parameters()},
    ]


OPTIMIZERS = {
    "sgd": lambda m: optimizer.SGD(0.1, m.parameters(), weight_decay=0.01),
    "nesterov": lambda m: plain.momentum(m, use_nesterov=True, weight_decay=0.01),
    "l1": lambda m: plain.momentum(m, weight_decay=paddle.regularizer.L1Decay(0.01)),
    "adam": lambda m: optimizer.Adam(0.01, parameters=m.parameters(), weight_decay=0.01),
    "multi-tensor": lambda m: optimizer.Adam(parameters=m.parameters(), use_multi_tensor=True),
    "adamw": lambda m: optimizer.AdamW(
        0.01, parameters=m.parameters(), apply_decay_param_fun=lambda name: ".w_" in name
    ),
    "groups": lambda m: optimizer.AdamW(0.01, parameters=groups(m)),
    "some parameters": lambda m: optimizer.Adam(parameters=m[2].parameters()),
    "global clip": lambda m: plain.momentum(m, grad_clip=nn.ClipGradByGlobalNorm(0.1)),
    "norm clip": lambda m: plain.momentum(m, grad_clip=nn.ClipGradByNorm(0.1)),
    "value clip": lambda m: plain.momentum(m, grad_clip=nn.ClipGradByValue(0.01)),
    "lookahead": lambda m: paddle.incubate.LookAhead(plain.momentum(m), k=3),
    **{
        name: lambda m, name=name: getattr(optimizer, name)(0.01, parameters=m.parameters())
        for name in ("Adagrad", "Adadelta", "Adamax", "Lamb", "RMSProp")
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_equals_the_plain_loop(name):
    ours, theirs = plain.mlp(), plain.mlp()
    expected = plain.loop(theirs, OPTIMIZERS[name](theirs), DATA, 10, epochs=2)
    plain.assert_close(fit(ours, OPTIMIZERS[name](ours)), expected, 1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_resumes_exactly_in_a_rebuilt_model(name):
    class Hold(Callback):
        saved = None

        def on_restore(self, state):
            state.restore(self.saved)

        def on_boundary(self, state):
            if state.step == 4:
                self.saved = state.snapshot().tree

    hold, first, second = Hold(), plain.mlp(), plain.mlp()
    expected = fit(first, OPTIMIZERS[name](first), callbacks=[hold])
    plain.assert_close(fit(second, OPTIMIZERS[name](second), callbacks=[hold]), expected, 0)


def test_lbfgs_gets_its_closure():
    ours, theirs = plain.mlp(), plain.mlp()
    search = optimizer.LBFGS(0.5, max_iter=4, parameters=theirs.parameters())

    def closure():
        search.clear_grad()
        loss = F.cross_entropy(theirs(paddle.to_tensor(DATA[0])), paddle.to_tensor(DATA[1]))
        loss.backward()
        return loss

    search.step(closure)
    own = optimizer.LBFGS(0.5, max_iter=4, parameters=ours.parameters())
    plain.assert_close(fit(ours, own, epochs=1, batch_size=99), plain.weights(theirs))


def test_the_default_is_adam_with_cross_entropy_and_accuracy():
    model, theirs = plain.mlp(), plain.mlp()
    history = Trainer(model).fit(DATA, DATA, shuffle=False)
    expected = plain.loop(theirs, optimizer.Adam(parameters=theirs.parameters()), DATA, 32)
    plain.assert_close(plain.weights(model), expected, 1e-6)
    assert list(history[0]) == ["epoch", "step", "loss", "accuracy", "val_loss", "val_accuracy"]


def test_a_parameter_that_sits_a_step_out_moves_as_in_the_plain_loop():
    ours, theirs = plain.Branches(), plain.Branches()
    expected = plain.loop(theirs, plain.momentum(theirs, weight_decay=0.1), DATA, 4, epochs=2)
    plain.assert_close(fit(ours, plain.momentum(ours, weight_decay=0.1), batch_size=4), expected)


def test_a_partial_accumulation_window_is_weighted_by_its_rows():
    data, ours, theirs = plain.classes(9), plain.mlp(), plain.mlp()
    expected = plain.loop(theirs, plain.momentum(theirs), data, 9, epochs=2)
    plain.assert_close(fit(ours, plain.momentum(ours), data, batch_size=4, accumulate=3), expected)


@pytest.mark.parametrize(("interval", "steps"), [("step", 6), ("epoch", 2)])
def test_the_scheduler_steps_per_update_or_per_epoch_and_never_in_evaluation(interval, steps):
    model, schedule = plain.mlp(), lr.ExponentialDecay(0.1, 0.5)
    trainer = Trainer(model, plain.momentum(model, schedule), accumulate=2, lr_interval=interval)
    trainer.fit(DATA, DATA, epochs=2, batch_size=10)
    trainer.evaluate(DATA)
    assert schedule.last_epoch == steps


def test_a_schedule_equals_the_plain_loop():
    ours, theirs = plain.mlp(), plain.mlp()
    one, other = (lr.LinearWarmup(lr.CosineAnnealingDecay(0.2, 9), 3, 0.0, 0.2) for _ in range(2))
    expected = plain.loop(theirs, plain.momentum(theirs, other), DATA, 10, 2, then=other.step)
    plain.assert_close(fit(ours, plain.momentum(ours, one)), expected, 1e-6)


def test_reduce_on_plateau_follows_the_validation_loss():
    model, schedule = plain.mlp(), lr.ReduceOnPlateau(0.1, factor=0.5, patience=0)
    wrong = DATA[0], (DATA[1] + 1) % 3
    history = Trainer(model, plain.momentum(model, schedule)).fit(DATA, wrong, epochs=3)
    assert history[0]["val_loss"] < history[1]["val_loss"] < history[2]["val_loss"]
    assert schedule() == 0.025


class TwoWays(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = plain.mlp()

    def forward(self, left, right):
        output = self.net(paddle.concat([left, right], 1))
        return output, output.sum(1)


@pytest.mark.parametrize("names", [None, ("right", "label", "left"), ("left", "right", "y")])
@pytest.mark.parametrize("compile", [False, True])
def test_several_inputs_and_outputs_in_tuples_or_dicts(names, compile):
    def loss(output, label):
        return F.cross_entropy(output[0], label) + output[1].square().mean()

    fields = DATA[0][:, :2], DATA[0][:, 2:], DATA[1]
    data = fields if names is None else dict(zip(names, fields, strict=True))
    if names and "label" in names:
        data = {"right": fields[1], "label": fields[2], "left": fields[0]}
    ours, theirs = TwoWays(), TwoWays()
    expected = plain.loop(theirs, plain.momentum(theirs), fields, 10, 2, loss)
    plain.assert_close(fit(ours, plain.momentum(ours), data, loss=loss, compile=compile), expected)
    scores, sums = Trainer(ours, loss=loss, compile=compile).predict(data, batch_size=7)
    np.testing.assert_allclose(scores, theirs.net(paddle.to_tensor(DATA[0])), atol=1e-5)
    assert sums.shape == (plain.ROWS,)


def test_a_compiled_model_switches_between_training_and_evaluation():
    ours, theirs = (plain.mlp(nn.BatchNorm1D(8)) for _ in range(2))
    histories = [
        Trainer(model, plain.momentum(model), compile=compile).fit(DATA, DATA, epochs=2)
        for model, compile in ((ours, True), (theirs, False))
    ]
    assert histories[0][1] == pytest.approx(histories[1][1], abs=1e-5)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Shifted(Doubled):
    def forward(self, x):
        return super().forward(x + 1)


@pytest.mark.parametrize("how", ["compile", "to_static"])
def test_a_compiled_model_may_inherit_or_come_compiled(how):
    theirs = Shifted(6, 3) if how == "compile" else Doubled(6, 3)
    ours = type(theirs)(6, 3)
    ours.set_state_dict(theirs.state_dict())
    ours = paddle.jit.to_static(ours) if how == "to_static" else ours
    expected = plain.loop(theirs, plain.momentum(theirs), DATA, 10, epochs=2)
    plain.assert_close(fit(ours, plain.momentum(ours), compile=how == "compile"), expected)


def test_a_recurrent_model_equals_the_plain_loop():
    class Recurrent(nn.Layer):
        def __init__(self):
            super().__init__()
            paddle.seed(0)
            self.lstm = nn.LSTM(2, 3)

        def forward(self, x):
            return self.lstm(x.reshape([-1, 3, 2]))[0][:, -1]

    ours, theirs = Recurrent(), Recurrent()
    expected = plain.loop(theirs, plain.momentum(theirs), DATA, 10, epochs=2)
    plain.assert_close(fit(ours, plain.momentum(ours)), expected)


def test_training_step_needs_no_label():
    class Autoencoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.net = plain.mlp(outputs=6)

        def training_step(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[0])

    ours, theirs = Autoencoder(), Autoencoder()
    plain.loop(theirs.net, plain.momentum(theirs), (DATA[0], DATA[0]), 10, 2, F.mse_loss)
    plain.assert_close(fit(ours, plain.momentum(ours), (DATA[0],)), plain.weights(theirs))


@pytest.mark.parametrize("strategy", [None, Static])
def test_a_nan_that_a_relu_hides_from_the_loss_stops_the_run(strategy):
    x, model = DATA[0].copy(), plain.mlp(nn.ReLU())
    x[25] = np.nan
    with pytest.raises(NonFiniteError, match="at step 3"):
        fit(model, plain.momentum(model), (x, DATA[1]), strategy=strategy and strategy())
    assert all(np.isfinite(array).all() for array in plain.weights(model).values())


def test_a_non_finite_loss_names_the_step_and_spares_the_weights():
    x = DATA[0].copy()
    x[25] = np.nan
    ours, theirs = (plain.mlp(nn.BatchNorm1D(8)) for _ in range(2))
    with pytest.raises(NonFiniteError, match="nan at step 3"):
        fit(ours, plain.momentum(ours), (x, DATA[1]))
    expected = plain.loop(theirs, plain.momentum(theirs), (x[:20], DATA[1][:20]), 10)
    plain.assert_close(plain.weights(ours), expected)


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({"max_steps": 14}, [6, 12, 14]), ({"max_steps": 6, "epochs": 3}, [6]), ({"epochs": 0}, [])],
)
def test_epochs_and_max_steps(limits, steps):
    history = Trainer(plain.mlp()).fit(DATA, batch_size=10, **limits)
    assert [entry["step"] for entry in history] == steps


def test_two_calls_of_fit_equal_one_of_both_epochs():
    once, twice = plain.mlp(nn.Dropout()), plain.mlp(nn.Dropout())
    Trainer(once).fit(DATA, epochs=2)
    trainer = Trainer(twice)
    trainer.fit(DATA)
    trainer.predict(DATA)
    assert len(trainer.fit(DATA)) == 1
    plain.assert_close(plain.weights(twice), plain.weights(once), 0)


def test_fit_learns_where_the_script_has_gradients_off():
    model = plain.mlp()
    with paddle.no_grad():
        weights = fit(model)
    plain.assert_close(weights, fit(plain.mlp()), 0)


def test_the_seed_decides_order_and_dropout():
    results = []
    for seed in (0, 0, 1):
        model = plain.mlp(nn.Dropout())
        results.append(Trainer(model, seed=seed).fit(DATA))
    assert results[0] == results[1] != results[2]


def test_fit_leaves_modes_generators_and_arrays_as_they_were():
    class Freeze(Callback):
        def on_fit_start(self, state):
            state.model[1].eval()

    model, x = plain.mlp(nn.BatchNorm1D(8)), DATA[0].copy()
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0].scale_(2),))
    np.random.seed(3)
    Trainer(model, callbacks=[Freeze()]).fit((x, DATA[1]), DATA, epochs=2, shuffle=False)
    assert np.random.random() == np.random.RandomState(3).random_sample()
    assert model[1].training and not model[1]._mean.numpy().any()
    np.testing.assert_array_equal(x, DATA[0])


@pytest.mark.parametrize("kind", ["int32", "uint8", "uint16"])
def test_numpy_defaults_and_small_labels_need_no_casts(kind):
    data = DATA[0].astype("float64"), DATA[1].astype(kind)[:, None]
    plain.assert_close(fit(plain.mlp(), data=data), fit(plain.mlp()), 0)
