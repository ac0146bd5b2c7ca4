import contextlib
import sys

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.callbacks import AMP, EMA, Checkpoint, Profiler, Recompute
from fleettrain.compat.amp import unscale
from fleettrain.compat.tensors import gradient
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError, NonFiniteError
from tests import jobs, simulated
from tests.callbacks import runs
from tests.steps import cases

# The simulated device has no 16-bit kernels for these.
NO_KERNEL = ["matmul_v2", "elementwise_add", "tanh"]


class Halved(nn.Layer):
    """`scale` has 16-bit kernels, so values and gradients really pass through 16 bits here."""

    def __init__(self):
        super().__init__()
        self.linear, self.types = nn.Linear(6, 8), set()

    def forward(self, x):
        x = paddle.scale(self.linear(x), 0.5)
        self.types.add((self.training, str(x.dtype)))
        return paddle.tanh(x)


class Scales(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, state):
        self.steps.append((state.callbacks[0].scale, state.skipped, state.optimizer.get_lr()))


def train(*callbacks, clip=None, rows=slice(38), x=runs.X, **options):
    paddle.set_device("sim")
    paddle.seed(0)
    model = nn.Sequential(Halved(), nn.Linear(8, 2))
    rate = paddle.optimizer.lr.ExponentialDecay(0.5, 0.9)
    optimizer = paddle.optimizer.SGD(rate, model.parameters(), grad_clip=clip)
    trainer = Trainer(model, optimizer, callbacks=callbacks, device="sim", progress=False)
    trainer.fit((x[rows], runs.Y[rows]), runs.VALID, **{"epochs": 2, "batch_size": 8, **options})
    return {"weights": get_weights(model), "types": sorted(model[0].types)}


def amp(level="O1", dtype="float16", **options):
    cast = ["scale"] if level == "O1" else []
    return AMP(level, dtype, white_list=cast, black_list=NO_KERNEL, **options)


def failure(*callbacks, **options):
    with pytest.raises(NonFiniteError) as error:
        train(*callbacks, **options)
    return str(error.value)


class HalvedGAN(cases.GAN):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(Halved(), nn.Linear(8, 1))


class SecondTurnOverflows(Callback):
    def on_gradients(self, state):
        if (state.step, state.optimizer_index) == (1, 1):
            state.gradients()[0].scale_(float("inf"))


def in_turns(*callbacks):
    model = HalvedGAN()
    optimizers = model.make_optimizer()
    result = cases.fit(model, (cases.X, cases.Z), 6, optimizers, callbacks=callbacks, device="sim")
    updates = [optimizer._learning_rate.last_epoch for optimizer in optimizers]
    return {**result, "updates": updates, "types": sorted(model.critic[0].types)}


def turns_on_the_device(folder):
    def overflowing(*more):
        return in_turns(SecondTurnOverflows(), amp(init_scale=64), *more)

    with contextlib.suppress(cases.Crashed):
        overflowing(Checkpoint(folder, every_steps=2), cases.Crash())
    return {
        "plain": {"weights": cases.loop_in_turns(HalvedGAN(), (cases.X, cases.Z))},
        "float32": in_turns(),
        "amp": in_turns(amp(init_scale=64)),
        "overflowing": overflowing(),
        "resumed": overflowing(Checkpoint(folder)),
    }


def on_the_device(folder):
    class Poison(Callback):
        def on_gradients(self, state):
            state.gradients()[0].scale_(float("inf"))

    def wild():
        return amp(init_scale=2.0**24, growth_interval=3)

    # Paddle allows bfloat16 on plug-in devices by their names.
    sys.modules["paddle.amp.auto_cast"]._is_custom_device_bfloat16_supported = lambda: True
    clip = nn.ClipGradByGlobalNorm(0.3)
    results = {
        "plain": train(),
        "clipped": [train(clip=clip), train(amp(), clip=clip)],
        "overflowing": train(wild(), scales := Scales(), epochs=4),
        "scales": scales.steps,
        "turns": turns_on_the_device(f"{folder}-turns"),
        "others": train(amp("O2"), Recompute(Halved), EMA(), Profiler()),
        "evaluation": train(amp(evaluation=True)),
        "bad data": failure(amp(), x=runs.X * np.nan),
        "bad gradients": failure(Poison(), amp(init_scale=1), epochs=9),
    }
    for level in ("O1", "O2"):
        for dtype in ("float16", "bfloat16"):
            results[level, dtype] = train(amp(level, dtype))
    with contextlib.suppress(runs.Crashed):
        train(wild(), Checkpoint(folder, every_steps=1), runs.At(9), epochs=4)
    return {**results, "resumed": train(wild(), Checkpoint(folder), epochs=4)}


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    return jobs.call(on_the_device, [simulated.variables()], str(tmp_path_factory.mktemp("amp")))[0]


def distance(first, second):
    return max(np.abs(w - second["weights"][name]).max() for name, w in first["weights"].items())


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 1e-2)])
def test_training_casts_and_stays_near_float32(device, level, dtype, tolerance):
    if dtype == "bfloat16" and paddle.version.major == "2":
        pytest.skip("Paddle 2.6 allows no bfloat16 on a plug-in device")
    result = device[level, dtype]
    assert result["types"] == [(False, "paddle.float32"), (True, f"paddle.{dtype}")]
    assert 0 < distance(result, device["plain"]) < tolerance
    assert all(weight.dtype == np.float32 for weight in result["weights"].values())


def test_evaluation_casts_on_request(device):
    assert device["evaluation"]["types"] == [(False, "paddle.float16"), (True, "paddle.float16")]


def test_gradients_are_unscaled_before_they_are_clipped(device):
    assert distance(*device["clipped"]) < 1e-3 < distance(device["clipped"][0], device["plain"])


def test_optimizers_in_turns_stay_near_a_plain_loop_and_overflow_alone(device):
    turns = device["turns"]
    assert (True, "paddle.float16") in turns["amp"]["types"]
    assert distance(turns["float32"], turns["plain"]) < 1e-5
    assert 0 < distance(turns["amp"], turns["plain"]) < 5e-3  # Adam magnifies the rounding
    assert (turns["amp"]["updates"], turns["overflowing"]["updates"]) == ([5, 5], [5, 4])
    np.testing.assert_equal(turns["resumed"], turns["overflowing"])


def test_an_overflow_skips_the_update_and_halves_the_scale(device):
    scales, skipped, rates = zip(*device["scales"], strict=True)
    first = skipped.index(False)
    assert first > 1
    assert scales[:first] == tuple(2.0 ** (23 - n) for n in range(first))
    assert set(rates[:first]) == {0.5} and rates[first] < 0.5
    assert (np.diff(scales) > 0).any()
    assert all(np.isfinite(w).all() for w in device["overflowing"]["weights"].values())


def test_the_loss_scale_resumes(device):
    assert distance(device["resumed"], device["overflowing"]) == 0


def test_recompute_casts_as_the_first_pass_did(device):
    assert device["others"]["types"] == device["O2", "float16"]["types"]
    assert distance(device["others"], device["O2", "float16"]) == 0


def test_real_divergence_still_stops_the_run(device):
    assert "the loss is nan at step 1" in device["bad data"]
    assert "at step 15, whatever the loss scale" in device["bad gradients"]


class ScalingOnTheCpu(AMP):
    """For jobs of several ranks, as the simulated device has no collectives."""

    def on_fit_start(self, state):
        self._scaling = True


def overflow_on_one_rank():
    class Scaling(ScalingOnTheCpu):
        def on_gradients(self, state):
            if state.rank == 1 and state.step == 2:
                state.gradients()[0].scale_(float("inf"))
            super().on_gradients(state)

    return {**runs.run(Scaling(), scales := Scales(), epochs=1), "steps": scales.steps}


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    first, second = jobs.call(overflow_on_one_rank, 2)
    np.testing.assert_equal(first, second)
    assert [skipped for _, skipped, _ in first["steps"]] == [False, False, True, False, False]


def test_unscale():
    gradients = [paddle.full([2], 8, dtype) for dtype in ("float32", "float64")]
    unscale(gradients, 4.0)
    assert [gradient.tolist() for gradient in gradients] == [[2, 2], [2, 2]]


def test_a_row_sparse_gradient_is_refused():
    table = paddle.create_parameter([3, 2], "float32")
    nn.functional.embedding(paddle.to_tensor([1]), table, sparse=True).sum().backward()
    with pytest.raises(ConfigError, match=r"nn\.Embedding"):
        unscale([gradient(table)], 4.0)


def test_sparse_tables_are_unscaled_too():
    def trained(*callbacks):
        paddle.seed(0)
        model = nn.Sequential(nn.Embedding(9, 6, sparse=True), nn.Linear(6, 2))
        optimizer = paddle.optimizer.SGD(0.5, model.parameters())
        trainer = Trainer(model, optimizer, callbacks=callbacks, device="cpu", progress=False)
        trainer.fit((np.arange(60) % 9, runs.Y))
        return {"weights": get_weights(model)}

    assert distance(trained(ScalingOnTheCpu()), trained()) < 1e-6


def test_on_the_cpu_it_says_so_once(capsys):
    trainer = runs.trainer(AMP("O2"))
    runs.fit(trainer, epochs=1)
    runs.fit(trainer, epochs=1)
    assert capsys.readouterr().err.count("runs in float32") == 1


@pytest.mark.parametrize(
    "options",
    [{"level": "O3"}, {"dtype": "fp16"}, {"init_scale": 0}, {"white_list": "a", "black_list": "a"}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ConfigError):
        AMP(**options)
