"""What the script has chosen stands."""

from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.optimizer import lr

from fleettrain import Callback, Trainer
from fleettrain.callbacks import EMA
from fleettrain.data import ImageFolder
from fleettrain.errors import ConfigError
from tests import jobs, plain
from tests.data.images.pictures import save

DATA = plain.classes()


def test_a_sublayer_in_eval_mode_stays_so_as_in_a_plain_loop(capsys):
    ours, theirs = (plain.mlp(nn.BatchNorm1D(8), nn.Dropout()) for _ in range(2))
    for layer in [*ours[1:3], *theirs[1:3]]:
        layer.eval()
    Trainer(ours, plain.momentum(ours)).fit(DATA, DATA, epochs=2, batch_size=10, shuffle=False)
    plain.assert_close(plain.weights(ours), plain.loop(theirs, plain.momentum(theirs), DATA, 10, 2))
    assert "2 layers stay in eval mode, starting with '1'" in capsys.readouterr().err


def test_a_whole_model_in_eval_mode_trains_through_its_own_train_method():
    class Frozen(nn.Sequential):
        def train(self):
            super().train()
            self[1].eval()

    model = Frozen(nn.BatchNorm1D(6), nn.BatchNorm1D(6))
    model.eval()
    Trainer(model).fit(DATA, DATA, epochs=2)
    assert model[0]._mean.numpy().all() and not model[1]._mean.numpy().any()
    assert not any(layer.training for layer in model.sublayers(include_self=True))


def with_a_new_head(seed=1):
    trainer = Trainer(model := plain.mlp())
    trainer.fit(DATA, global_batch_size=10, shuffle=False)
    paddle.seed(seed + trainer.rank)
    model[2] = nn.Linear(8, 4)
    trainer.fit(DATA, global_batch_size=10, shuffle=False)
    return plain.weights(model)


def test_the_default_optimizer_takes_up_a_new_head_and_keeps_its_state():
    theirs = plain.mlp()
    paddle.seed(1)
    head = nn.Linear(8, 4)
    adam = optimizer.Adam(parameters=theirs.parameters() + head.parameters())
    plain.loop(theirs, adam, DATA, 10)
    theirs[2] = head
    expected = plain.loop(theirs, adam, DATA, 10)
    for found in [with_a_new_head(), *jobs.call(with_a_new_head, 2)]:
        plain.assert_close(found, expected)


class Picky(nn.Sequential):
    def make_optimizer(self, schedule):
        return optimizer.SGD(0.1, [p for p in self.parameters() if not p.stop_gradient])


def test_a_models_own_optimizer_takes_up_what_is_unfrozen_or_added():
    class Grow(Callback):
        @contextmanager
        def around_fit(self, state):
            if state.step:
                state.model.add_sublayer("added", nn.Linear(3, 3))
            yield

    model = Picky(nn.Linear(6, 3))
    model[0].bias.stop_gradient = True
    trainer = Trainer(model, callbacks=[Grow()])
    trainer.fit(DATA)
    model[0].bias.stop_gradient = False
    trainer.fit(DATA)
    assert model[0].bias.numpy().all() and model.added.bias.numpy().all()


def test_the_rate_factors_of_a_models_recipe_hold_for_its_own_optimizer_alone():
    class Recipe(nn.Linear):
        def make_optimizer(self, schedule):
            groups = [{"params": [self.weight]}, {"params": [self.bias], "learning_rate": 5.0}]
            return optimizer.SGD(0.1, groups)

    ours, theirs = Recipe(6, 3), Recipe(6, 3)
    theirs.set_state_dict(ours.state_dict())
    trainer = Trainer(ours)
    for _ in range(2):
        trainer.fit(DATA, shuffle=False)
    Trainer(ours, plain.momentum(ours)).fit(DATA, shuffle=False)
    plain.loop(theirs, theirs.make_optimizer(None), DATA, 32, epochs=2)
    theirs.bias.optimize_attr["learning_rate"] = 1.0
    plain.assert_close(plain.weights(ours), plain.loop(theirs, plain.momentum(theirs), DATA, 32))


def test_parameters_that_would_silently_go_untrained_are_refused():
    class Thaw(Callback):
        def on_epoch_start(self, state):
            state.model[0].bias.stop_gradient = state.epoch == 0

    model = Picky(nn.Linear(6, 3))
    model[0].bias.stop_gradient = True
    with pytest.raises(ConfigError, match=r"0\.bias was added or unfrozen during fit"):
        Trainer(model, callbacks=[Thaw()]).fit(DATA, epochs=2)
    trainer = Trainer(model := plain.mlp(), plain.momentum(model))
    model[2] = nn.Linear(8, 3)
    with pytest.raises(ConfigError, match="after any layer is replaced"):
        trainer.fit(DATA)


def test_a_loss_with_weights_is_refused_unless_they_are_not_to_learn():
    class Through(nn.Layer):
        def __init__(self):
            super().__init__()
            self.network = nn.Linear(3, 3)

        def forward(self, output, label):
            return nn.functional.cross_entropy(self.network(output), label)

    with pytest.raises(ConfigError, match="the loss has trainable parameters"):
        Trainer(plain.mlp(), loss=Through()).fit(DATA)
    (loss := Through()).network.eval()
    Trainer(model := plain.mlp(), loss=loss).fit(DATA)
    assert model[0].bias.numpy().all() and not loss.network.bias.numpy().any()


def test_ema_averages_a_weight_from_when_it_is_unfrozen():
    model, seen = plain.mlp(), []

    class Thaw(Callback):
        def on_epoch_start(self, state):
            model[0].weight.stop_gradient = state.epoch == 0

        def on_step_end(self, state):
            seen.append(model[0].weight.numpy())

        def on_eval_end(self, state):
            trainer.predict(DATA[0])
            self.evaluated = model[0].weight.numpy()
            assert not (model.training or paddle.is_grad_enabled())

    model[0].weight.stop_gradient = True
    trainer = Trainer(model, callbacks=[thaw := Thaw(), EMA(0.5, warmup=False)])
    trainer.fit(DATA, DATA, epochs=3)
    expected = seen[0]
    for weight in seen:
        expected = (expected + weight) / 2
    for _ in range(3):
        np.testing.assert_allclose(thaw.evaluated, expected, atol=1e-7)
        trainer.evaluate(DATA)


def test_paddles_generator_goes_on_as_if_the_trainer_had_not_run():
    trainer = Trainer(plain.mlp(nn.Dropout()))
    paddle.seed(5)
    expected = paddle.rand([2, 3]).numpy()[1]
    paddle.seed(5)
    paddle.rand([3])
    trainer.fit(plain.Rows(*DATA), DATA)
    trainer.predict(DATA)
    np.testing.assert_array_equal(paddle.rand([3]).numpy(), expected)


@pytest.mark.parametrize("kind", [lambda *fields: fields, plain.Rows, plain.RowStream])
def test_short_calls_of_fit_add_up_to_a_long_one(kind):
    once, often = plain.mlp(nn.Dropout()), plain.mlp(nn.Dropout())
    Trainer(once).fit(kind(*DATA), max_steps=16, batch_size=10)
    trainer = Trainer(often)
    for _ in range(4):
        trainer.fit(kind(*DATA), max_steps=4, batch_size=10)
    plain.assert_close(plain.weights(often), plain.weights(once), 0)


def test_other_data_starts_at_its_first_row():
    trainer = Trainer(plain.mlp())
    trainer.fit(DATA, max_steps=2, batch_size=10)
    (entry,) = trainer.fit(plain.classes(seed=1), batch_size=10)
    assert (entry["epoch"], entry["step"]) == (1, 8)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda: lr.CosineAnnealingDecay(0.1, 10),
        lambda: lr.MultiStepDecay(0.1, [10, 20]),
        lambda: lr.PiecewiseDecay([3, 6], [0.1, 0.01, 0.001]),
        lambda: lr.LinearWarmup(lr.PolynomialDecay(0.1, 8), 2, 0.0, 0.1),
        lambda: lr.StepDecay(0.1, 4),
        lambda: lr.ExponentialDecay(0.1, 0.9),
        lambda: lr.LambdaDecay(0.1, lambda epoch: 1 - epoch / 10),
    ],
)
def test_a_schedule_for_epochs_needs_its_interval_stated(schedule):
    model = plain.mlp()
    with pytest.raises(ConfigError, match="lr_interval='epoch'"):
        Trainer(model, plain.momentum(model, schedule())).fit(DATA, epochs=10, batch_size=2)
    assert not model[0].bias.numpy().any()
    trainer = Trainer(model, plain.momentum(model, rate := schedule()), lr_interval="step")
    trainer.fit(DATA, epochs=10, max_steps=2, batch_size=2)
    assert rate.last_epoch == 2


@pytest.mark.parametrize(
    "schedule",
    [
        lambda: lr.CosineAnnealingDecay(0.1, 270),
        lambda: lr.MultiStepDecay(0.1, [100, 200]),
        lambda: lr.LinearWarmup(0.1, 5, 0.0, 0.1),
        lambda: lr.LinearLR(0.1, 5),
        lambda: lr.NoamDecay(64, 10),
        lambda: lr.OneCycleLR(0.1, 270),
        lambda: lr.ExponentialDecay(0.1, 0.99),
        lambda: lr.LambdaDecay(0.1, lambda step: min(step / 5, 1 - step / 270)),
    ],
)
def test_a_schedule_for_steps_needs_nothing(schedule):
    model = plain.mlp()
    trainer = Trainer(model, plain.momentum(model, rate := schedule()))
    trainer.fit(DATA, epochs=10, max_steps=2, batch_size=2)
    assert rate.last_epoch == 2


def test_a_stream_shows_its_length_in_time_for_a_schedule_that_counts_epochs():
    model, stream = plain.mlp(), plain.RowStream(*plain.classes(2000))
    trainer = Trainer(model, plain.momentum(model, lr.ExponentialDecay(0.1, 0.9)))
    with pytest.raises(ConfigError, match="at least 16 steps"):
        trainer.fit(stream, epochs=10, batch_size=2)


def test_a_plateau_that_wants_more_needs_its_metric_named():
    model = plain.mlp()
    with pytest.raises(ConfigError, match="lr_monitor"):
        Trainer(model, plain.momentum(model, lr.ReduceOnPlateau(0.1, "max"))).fit(DATA, DATA)


def test_class_numbers_go_with_a_save_until_the_head_is_replaced(tmp_path):
    def folder(name, classes):
        for each in classes:
            save(tmp_path / name / each / "0.jpg")
        return ImageFolder(tmp_path / name, size=4)

    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))

    first, second = Trainer(model()), Trainer(model())
    first.fit(folder("all", "abc"))
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert second.evaluate(folder("some", "bc")) == first.evaluate(folder("some", "bc"))
    second.model[1] = nn.Linear(48, 2)
    second.fit(data := folder("some", "bc"))
    assert data.classes == ["b", "c"]
