"""The fused update against the optimizer's own `step` in float64."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import SGD, Adam, AdamW, Momentum
from paddle.regularizer import L1Decay, L2Decay

from fleettrain.cpu import rules, update

pytestmark = pytest.mark.skipif(not rules.usable(), reason="needs the oneDNN of Linux on x86")
SHAPES = [(400, 331), (7,), (1,), (33, 5)]
FUSED = {
    "Adam": (Adam, {"beta1": 0.8, "epsilon": 1e-3}),
    "Adam with L2": (Adam, {"weight_decay": L2Decay(0.5), "grad_clip": nn.ClipGradByValue(0.5)}),
    "AdamW": (AdamW, {"weight_decay": 0.5, "grad_clip": nn.ClipGradByGlobalNorm(2.0)}),
    "AdamW within its bound": (AdamW, {"grad_clip": nn.ClipGradByGlobalNorm(1e4)}),
    "Momentum": (Momentum, {"weight_decay": 0.1, "grad_clip": nn.ClipGradByGlobalNorm(99.0)}),
    "Nesterov": (Momentum, {"momentum": 0.7, "use_nesterov": True}),
}


def built(kind, options, dtype, shapes=SHAPES):
    rng, parameters = np.random.default_rng(0), []
    for shape in shapes:
        parameters.append(paddle.create_parameter(shape, dtype))
        parameters[-1].set_value(rng.standard_normal(shape, np.float32).astype(dtype))
    parameters[-1].need_clip = False
    if kind is AdamW:
        parameters[1].optimize_attr = {"learning_rate": 3.0}
        options = {**options, "apply_decay_param_fun": parameters[2].name.__ne__}
    return kind(0.05, parameters=parameters, **options), parameters


@pytest.mark.parametrize("name", FUSED)
def test_the_steps_are_the_optimizers_own(name):
    (ours, found), (plain, wanted) = (built(*FUSED[name], each) for each in ("float32", "float64"))
    rng, fused = np.random.default_rng(1), update.fused_update(ours, found, found)
    for step in range(4):
        arrays = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
        fused([paddle.to_tensor(array.T.copy()).T for array in arrays])
        for parameter, array in zip(wanted, arrays, strict=True):
            (parameter * paddle.to_tensor(array, "float64")).sum().backward()
        plain.step()
        plain.clear_grad()
        for optimizer in (ours, plain):
            optimizer.set_lr(0.01 * (step + 1))
    states = ours.state_dict().values(), plain.state_dict().values()
    for got, expected in [*zip(found, wanted, strict=True), *zip(*states, strict=True)]:
        # Adam divides by a gradient that L2 decay may all but cancel.
        close = np.isclose(got.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
        assert close.mean() > 0.9999


@pytest.mark.parametrize(
    ("kind", "options", "shapes"),
    [
        (Adam, {}, SHAPES[1:]),
        (Adam, {"weight_decay": L1Decay(0.1)}, SHAPES),
        (Momentum, {"weight_decay": L1Decay(0.1)}, SHAPES),
        (SGD, {}, SHAPES),
    ],
)
def test_small_models_and_other_rules_are_left_to_paddle(kind, options, shapes):
    optimizer, parameters = built(kind, options, "float32", shapes)
    assert update.fused_update(optimizer, parameters, parameters) is None


def test_a_parameter_that_has_changed_its_shape_is_left_to_the_optimizer(monkeypatch):
    optimizer, parameters = built(Adam, {}, "float32")
    fused, steps = update.fused_update(optimizer, parameters, parameters), []
    monkeypatch.setattr(optimizer, "step", lambda: steps.append(1))
    parameters[0].get_tensor().set(np.ones(3, np.float32), paddle.CPUPlace())
    fused([paddle.ones_like(each) for each in parameters])
    assert steps == [1] and parameters[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", range(len(SHAPES)))
def test_one_value_that_is_not_finite_is_found(place, bad):
    optimizer, parameters = built(Adam, {}, "float32")
    fused = update.fused_update(optimizer, parameters, parameters)
    arrays = [np.ones(shape, np.float32) for shape in SHAPES]
    assert fused.all_finite([*map(paddle.to_tensor, arrays)])
    arrays[place].flat[-1] = bad
    assert not fused.all_finite([*map(paddle.to_tensor, arrays)])
    assert not fused.all_finite([paddle.to_tensor(arrays[place])])
