"""Several optimizers, in one process."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from fleettrain import Callback
from fleettrain.callbacks import Checkpoint
from fleettrain.errors import CheckpointError, ConfigError, NonFiniteError
from fleettrain.storage.series import read
from fleettrain.strategies import Static
from tests import plain
from tests.steps import cases
from tests.steps.cases import GAN, IDS, Clicks, X, Y, Z


@pytest.mark.parametrize("kind", [GAN, cases.Shared])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_turns_equal_a_plain_loop(kind, accumulate):
    found = cases.fit(kind(), (X, Z), 6 // accumulate, accumulate=accumulate)
    plain.assert_close(found["weights"], cases.loop_in_turns(kind(), (X, Z)))


def test_turns_are_compiled():
    found = cases.fit(GAN(), (X[:12], Z[:12]), compile=True)
    plain.assert_close(found["weights"], cases.loop_in_turns(GAN(), (X[:12], Z[:12])))


def test_the_history_has_each_loss_and_their_sum():
    last = cases.fit(model := GAN(), (X, Z))["history"][-1]
    (batch,) = cases.batches((X, Z), len(X))
    second = model.training_step(batch, 1)
    assert last["val_loss_0"] == pytest.approx(model.training_step(batch, 0).item())
    assert last["val_loss_1"] == pytest.approx(second["loss"].item())
    assert last["val_fooled"] == pytest.approx(second["fooled"].item())
    for prefix in "", "val_":
        assert last[f"{prefix}loss"] == pytest.approx(sum(last[f"{prefix}loss_{i}"] for i in "01"))
    assert cases.trainer(model).evaluate((X, Z))["loss"] == pytest.approx(last["val_loss"])


def test_metrics_read_the_one_turn_that_has_an_output():
    class Scored(Clicks):
        turns = [1]

        def training_step(self, batch, optimizer_index):
            logits = self(batch[0])
            more = {"output": logits, "label": batch[1]} if optimizer_index in self.turns else {}
            return {"loss": F.cross_entropy(logits, batch[1]), **more}

    last = cases.fit(model := Scored(False), (IDS, Y), metrics=["accuracy"])["history"][-1]
    right = model(paddle.to_tensor(IDS)).numpy().argmax(1) == Y
    assert last["val_accuracy"] == pytest.approx(right.mean())
    for model.turns in [], [0, 1]:
        with pytest.raises(ConfigError, match="exactly one"):
            cases.fit(model, (IDS, Y), metrics=["accuracy"])


def test_a_turn_without_a_loss_moves_neither_weights_nor_rate():
    class Lazy(GAN):
        calls = 0

        def training_step(self, batch, optimizer_index):
            self.calls += optimizer_index * self.training
            if optimizer_index == 0 or self.calls % 3 == 0:
                return super().training_step(batch, optimizer_index)

    plain.assert_close(cases.fit(Lazy(), (X, Z))["weights"], cases.loop_in_turns(Lazy(), (X, Z)))


def test_hooks_see_one_turn_at_a_time_and_a_failure_thaws_the_model():
    class Watch(Callback):
        def on_gradients(self, state):
            seen.append((state.optimizer_index, state.gradients()[-1].shape))
            if len(seen) == 4:
                state.gradients()[0].scale_(float("nan"))

    seen, model = [], GAN()
    with pytest.raises(NonFiniteError, match=r"step 2 .* the update of optimizer 1"):
        cases.fit(model, (X, Z), callbacks=[Watch()])
    assert seen == [(0, [1]), (1, [6])] * 2
    assert not any(parameter.stop_gradient for parameter in model.parameters())


def test_a_resume_takes_up_the_one_rate_that_changed(tmp_path, capsys):
    model = GAN()
    callbacks = [Checkpoint(tmp_path)]
    cases.trainer(model, model.make_optimizer(), callbacks=callbacks).fit((X, Z), max_steps=3)
    model = GAN(rate=0.5)
    trainer = cases.trainer(model, model.make_optimizer(), callbacks=[Checkpoint(tmp_path)])
    trainer.fit((X, Z), max_steps=4)
    rates = [optimizer.get_lr() for optimizer in trainer.optimizers]
    assert rates == pytest.approx([0.2 * 0.9**4, 0.5 * 0.8**4])
    said = "".join(capsys.readouterr())
    assert "of optimizer 1 was" in said
    assert "of optimizer 0" not in said


def test_a_checkpoint_has_its_own_optimizers(tmp_path):
    def run(count):
        model = Clicks(sparse=False)
        callbacks = [Checkpoint(tmp_path)]
        cases.trainer(model, model.make_optimizer()[:count], callbacks=callbacks).fit((IDS, Y))

    run(1)
    saved = read(tmp_path, None)[0]
    assert saved["optimizer"]["slots"].keys() == {"table.weight"}
    assert saved["run"]["call"]["optimizer"]["learning_rate"] == 0.1
    with pytest.raises(CheckpointError, match="with Adagrad, but this run uses Adagrad and Adam"):
        run(2)


def test_optimizers_that_share_a_loss_and_a_scheduler():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    model = Clicks(sparse=False)
    expected = cases.loop(model, (IDS, Y), loss, model.make_optimizer())
    plain.assert_close(cases.fit(Clicks(), (IDS, Y))["weights"], expected)
    rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.99)
    optimizers = [plain.momentum(layer, rate) for layer in model.children()]
    cases.fit(model, (IDS, Y), optimizers=optimizers)
    assert rate.last_epoch == 5


def test_a_table_takes_its_turn():
    expected = cases.loop_in_turns(cases.ClicksInTurns(sparse=False), (IDS, Y))
    plain.assert_close(cases.fit(cases.ClicksInTurns(), (IDS, Y))["weights"], expected)


class ByItself(Clicks):
    def training_step(self, batch):
        F.cross_entropy(self(batch[0]), batch[1]).backward()
        self.make_optimizer()[1].step()


def test_what_is_refused():
    def refused(match, model, optimizers=None, data=(IDS, Y), **options):
        with pytest.raises(ConfigError, match=match):
            cases.fit(model, data, optimizers=optimizers, **options)

    model = Clicks(sparse=False)
    first, second = model.make_optimizer()
    refused("two optimizers hold table.weight", model, [first, plain.momentum(model)])
    refused("twice", model, [first, first])
    refused("a list of them", model, [first, None])
    refused("LBFGS", model, [first, paddle.optimizer.LBFGS(parameters=model.head.parameters())])
    refused("Static builds one graph", model, strategy=Static())
    late = plain.momentum(model.head, paddle.optimizer.lr.CosineAnnealingDecay(0.1, T_max=2))
    refused("written for epochs", model, [first, late], epochs=2)
    refused("steps an optimizer .* by itself", own := ByItself(sparse=False))
    plain.assert_close(plain.weights(own), plain.weights(model), 0)
    trainer = cases.trainer(model, [first, second])
    with pytest.raises(ConfigError, match="find_lr finds the rate of one"):
        trainer.find_lr((IDS, Y))
    with pytest.raises(ConfigError, match="`optimizers`"):
        trainer.optimizer.get_lr()
    assert cases.trainer(model, [first]).optimizer is first


def test_a_step_may_optimize_a_tensor_that_is_not_the_models():
    class Inner(Clicks):
        def training_step(self, batch):
            shift = paddle.create_parameter([3], "float32")
            paddle.optimizer.SGD(parameters=[shift]).step()
            return F.cross_entropy(self(batch[0]), batch[1])

    found, expected = (cases.fit(kind(False), (IDS, Y)) for kind in (Inner, Clicks))
    np.testing.assert_allclose(
        found["weights"]["table.weight"], expected["weights"]["table.weight"], atol=1e-6
    )


def test_load_takes_the_state_of_each_optimizer(tmp_path):
    first = cases.trainer(whole := Clicks(sparse=False), callbacks=[Checkpoint(tmp_path)])
    first.fit((IDS, Y))
    second = cases.trainer(loaded := Clicks(sparse=False))
    second.load(tmp_path, optimizer=True)
    for trainer in first, second:
        trainer.fit((IDS, Y), shuffle=False)
    plain.assert_close(plain.weights(loaded), plain.weights(whole), 0)
