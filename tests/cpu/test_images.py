"""The image kernels, forward and backward, against Paddle's own in float64."""

import copy
from contextlib import nullcontext

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.vision.models import resnet

from fleettrain.compat.batch_norm import shared_statistics
from fleettrain.compat.kernels import empty
from fleettrain.compat.tensors import to_numpy
from fleettrain.cpu import library, onednn, rules
from fleettrain.cpu.autocast import autocast
from fleettrain.cpu.images import methods, recording
from fleettrain.cpu.images.norm import Pixels
from fleettrain.cpu.images.tape import Tape
from tests.cpu.stand_in import bfloat16_cpu, rounded

pytestmark = [
    pytest.mark.skipif(not library.available(), reason="needs oneDNN and AVX2"),
    pytest.mark.filterwarnings("ignore:When training"),
]


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    """The steps of each tape that has run. Methods are chosen afresh, as tests move the limits."""
    found, run = [], Tape.run
    monkeypatch.setattr(Tape, "run", lambda tape, *a: found.append(tape.steps) or run(tape, *a))
    yield found
    for cached in methods.convolution, methods.pooling, methods.in_bfloat16:
        cached.cache_clear()


def randomised(layer, rng):
    """With weights that bfloat16 holds exactly."""
    for name, each in layer.named_parameters():
        size = np.prod(each.shape[1:]) ** -0.5
        values = (
            rng.uniform(0.5, 2, each.shape) if "_var" in name else rng.normal(0, size, each.shape)
        )
        each.set_value(rounded(values))
    return layer


def results(call, layer, x, dtype):
    """The output, the gradients for a fixed one of the output's, and the running statistics."""
    layer = copy.deepcopy(layer)
    layer.to(dtype=dtype)
    x = paddle.to_tensor(x.astype(dtype), stop_gradient=False)
    y = call(layer, x)
    y.backward(paddle.to_tensor(rounded(np.random.default_rng(0).normal(size=y.shape)), dtype))
    own = {name: p if p.stop_gradient else p.grad for name, p in layer.named_parameters()}
    return {name: each.numpy() for name, each in {"y": y, "x": x.grad, **own}.items()}


def errors(call, layer, x):
    ours = results(call, layer, x, "float32")
    exact = results(nn.Layer.__call__, layer, x, "float64")
    assert {name: each.shape for name, each in ours.items()} == {
        name: each.shape for name, each in exact.items()
    }
    return {k: np.linalg.norm(ours[k] - v) / max(np.linalg.norm(v), 1e-3) for k, v in exact.items()}


def lowered(call):
    def run(layer, x):
        with autocast({"conv2d", "matmul"}):
            return call(layer, x)

    return run


def random_convolution(rng, filters, groups=1, bias=False):
    size, stride, gap = rng.integers(1, [[5], [4], [3]], (3, 2)).tolist()
    padding = [int(rng.integers(0, each)) for each in np.repeat(size, 2)]
    padding = "SAME" if gap == [1, 1] else padding
    inputs = groups * int(rng.integers(1, 20))
    layer = nn.Conv2D(inputs, filters, size, stride, padding, gap, groups, bias_attr=bias and None)
    shape = rng.integers(1, 4), inputs, *rng.integers(7, 13, 2)
    return randomised(layer, rng), rounded(rng.normal(size=shape))


@pytest.mark.parametrize("method", ["Direct", "Unfolded", "Winograd"])
def test_each_method_of_convolution(method, monkeypatch, tapes):
    monkeypatch.setattr(methods, "_FEW_PIXELS", 10**6 if method == "Unfolded" else 0)
    monkeypatch.setattr(methods, "_FEW_TILES", 0)
    rng = np.random.default_rng(1)
    for case in range(8):
        if method == "Winograd":
            inputs, filters = (272, 64) if case == 0 else rng.choice([64, 80], 2).tolist()
            layer = randomised(nn.Conv2D(inputs, filters, 3, padding=1, bias_attr=False), rng)
            x = rng.normal(size=(rng.integers(1, 3), inputs, *rng.choice([3, 4, 7, 9, 10], 2)))
        else:
            groups = 1 + case % 2 * (method == "Direct")
            layer, x = random_convolution(rng, 16 * groups, groups, bias=case % 3 == 0)
        assert max(errors(recording.chain, nn.Sequential(layer), x).values()) < 1e-5, layer
    assert [type(steps[0]._method).__name__ for steps in tapes].count(method) >= 6


def test_a_convolution_in_bfloat16_rounds_its_activations_and_nothing_else(tapes):
    rng = np.random.default_rng(2)
    with bfloat16_cpu():
        for case in range(10):
            groups = 1 + case % 3
            layer, x = random_convolution(
                rng, groups * int(rng.integers(1, 12)), groups, case % 2 == 0
            )
            found = errors(lowered(nn.Layer.__call__), layer, x)
            assert max(found.pop("y"), found.pop("x")) < 2**-8, layer
            assert max(found.values()) < 1e-5, layer
        assert len(tapes) >= 5
        y = lowered(nn.Layer.__call__)(nn.Conv2D(16, 16, 3), paddle.randn([2, 16, 8, 8]))
    assert y.dtype == paddle.float32 and np.array_equal(y.numpy(), rounded(y.numpy()))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_with_and_without_relu(training, tapes):
    rng = np.random.default_rng(3)
    for case, shape in enumerate([(1, 16, 1, 1), (2, 32, 1, 2), (5, 48, 23, 19), (3, 16, 41, 40)]):
        norm = nn.BatchNorm2D(shape[1], momentum=0.7, epsilon=1e-3)
        layer = randomised(nn.Sequential(norm, *[nn.ReLU()] * (case % 2)), rng)
        layer.train() if training else layer.eval()
        x = rng.normal(100 * (case == 2), 1, shape).astype("float32")  # far from zero, once
        assert max(errors(recording.chain, layer, x).values()) < 2e-5, shape
    assert [len(steps) for steps in tapes] == [1] * 4


def test_pooling(tapes):
    rng = np.random.default_rng(4)
    pools = [nn.MaxPool2D(3, 2, 1), nn.MaxPool2D(2), nn.MaxPool2D([3, 2], [1, 3], [0, 1])]
    for pool in [*pools, nn.AdaptiveAvgPool2D(1)]:
        shape = (2, 32, *rng.integers(4, 11, 2))
        x = rng.permutation(256)[: shape[2] * shape[3]].reshape(shape[2:]) - np.zeros(shape) - 200
        assert max(errors(recording.chain, nn.Sequential(pool), x).values()) < 1e-6
        with bfloat16_cpu():
            assert max(errors(lowered(recording.chain), nn.Sequential(pool), x).values()) < 2**-8
    assert len(tapes) == 8


def network(rng):
    shortcut = nn.Sequential(nn.Conv2D(16, 64, 1, 2, bias_attr=False), nn.BatchNorm2D(64))
    layers = nn.Sequential(
        *(nn.Conv2D(3, 16, 3), nn.ReLU(), resnet.BasicBlock(16, 16)),
        *(resnet.BottleneckBlock(16, 16, 2, shortcut), resnet.BottleneckBlock(64, 16)),
    )
    return randomised(layers, rng), rounded(rng.normal(size=(4, 3, 14, 15)))


@pytest.mark.parametrize("training", [True, False])
def test_residual_blocks_are_one_operation(training, tapes):
    layers, x = network(np.random.default_rng(5))
    layers.train() if training else layers.eval()
    assert max(errors(recording.chain, layers, x).values()) < 1e-4
    assert len(tapes) == 1
    with paddle.no_grad():  # which works in place
        y = recording.chain(layers, paddle.to_tensor(x))
        np.testing.assert_allclose(y, layers(paddle.to_tensor(x)), atol=1e-4)


@pytest.mark.parametrize("missing", ["nothing", "convolution_backward_data"])
def test_residual_blocks_in_bfloat16(missing, monkeypatch, tapes):
    """Where oneDNN has no code for a pass, the layer runs in float32 among the others."""
    layers, x = network(np.random.default_rng(5))
    with bfloat16_cpu(), monkeypatch.context() as patch:
        make = onednn._make

        def partly(kind, arguments, then):
            lacks = kind == missing and arguments[1].dtype == "bfloat16"
            return None if lacks else make(kind, arguments, then)

        patch.setattr(onednn, "_make", partly)
        onednn.primitive.cache_clear()
        found = errors(lowered(recording.chain), layers, x)
        onednn.primitive.cache_clear()
    used = {step._method.dtype for step in tapes[0] if hasattr(step, "_method")}
    assert used == {"bfloat16" if missing == "nothing" else "float32"}
    # A gradient changes by all of its size wherever rounding takes a value across ReLU's corner.
    assert 1e-3 < found["y"] < 0.03 and np.median([*found.values()]) < 0.2, found


def test_statistics_that_the_ranks_share(tapes):
    def on_three_ranks(call):
        def run(layers, x):
            # Every sum is three times this rank's, as if each of three had the same rows.
            with shared_statistics(layers, lambda: True, lambda v: sent.append(v) or 3 * v):
                return call(layers, x)

        return run

    sent, (layers, x) = [], network(np.random.default_rng(5))
    assert max(errors(on_three_ranks(recording.chain), layers, x).values()) < 1e-4
    assert len(tapes) == 1 and len(sent) == 2 * 9


def test_our_passes_round_to_the_nearest_even_bfloat16():
    values = np.resize(np.float32([1 + 2**-8, 1 + 3 * 2**-8, -0.1, 3.4e38, -np.inf, np.nan]), 16)
    zeros = onednn.cast(paddle.zeros([1, 1, 1, 16]), "bfloat16")
    pixels = Pixels(zeros)
    y = pixels.affine(zeros, pixels.terms(0, 1, values), None, False, empty([16], "bfloat16"))
    np.testing.assert_array_equal(to_numpy(y), rounded(values))


def test_hooks_odd_options_and_frozen_weights_are_honoured(tapes):
    layers, x = network(np.random.default_rng(6))
    layers[3].bn2.register_forward_post_hook(lambda _, __, y: 2 * y)
    layers[2].conv2.weight.stop_gradient = True
    layers[4].bn3.weight.stop_gradient = layers[4].bn3.bias.stop_gradient = True
    odd = nn.Conv2D(64, 24, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2D(24), nn.ReLU()
    layers = nn.Sequential(layers, nn.MaxPool2D(2, ceil_mode=True), *odd)
    found = errors(recording.chain, layers, x)
    del found["2.bias"]  # whose gradient is zero, before BatchNorm
    assert max(found.values()) < 1e-4
    assert [len(steps) for steps in tapes] == [6, 6]


def test_wrong_images_get_paddles_errors():
    layers, _ = network(np.random.default_rng(7))
    for shape in [2, 4, 9, 9], [3, 9, 9]:
        with pytest.raises(ValueError):
            recording.chain(layers, paddle.ones(shape))


def test_a_second_derivative_is_right_for_a_convolution_and_refused_for_a_network():
    def penalty(block):
        def run(layer, x):
            with block:
                y = layer(x)
            return paddle.grad(y.square().sum(), x, create_graph=True)[0]

        return run

    rng = np.random.default_rng(8)
    with bfloat16_cpu():
        for case in range(4):
            layer, x = random_convolution(rng, 16, 1 + case % 2, bias=True)
            ours = results(penalty(autocast({"conv2d"})), layer, x, "float32")
            for name, exact in results(penalty(nullcontext()), layer, x, "float64").items():
                assert np.linalg.norm(ours[name] - exact) < 0.01 * np.linalg.norm(exact), layer
    assert not rules.lowered()
    layers, x = network(rng)
    x = paddle.to_tensor(x, stop_gradient=False)
    with pytest.raises(OSError, match="FLEETTRAIN_TUNE=0"):  # Paddle wraps errors in backward
        paddle.grad(recording.chain(layers, x).sum(), x, create_graph=True)
