"""The kernels of dense layers, forward and backward, against Paddle's operations in float64."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from fleettrain.compat.threads import openmp
from fleettrain.cpu import onednn, rows, rules
from fleettrain.cpu.attention import attention
from fleettrain.cpu.dropout import dropout
from fleettrain.cpu.layer_norm import layer_norm
from fleettrain.cpu.linear import linear
from fleettrain.cpu.products import matrix
from tests.cpu.stand_in import bfloat16_cpu, rounded

pytestmark = pytest.mark.skipif(not rules.usable(), reason="needs the oneDNN of Linux on x86")
ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(rows, "FEWEST_VALUES", 0)


def normal(rng, *shapes):
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def results(function, arrays, upstream, dtype="float32", frozen=()):
    """The output, and the gradient of each array that is not frozen."""
    inputs = [
        paddle.to_tensor(array, dtype, stop_gradient=place in frozen)
        for place, array in enumerate(arrays)
    ]
    paddle.seed(1)
    out = function(*inputs)
    out.backward(paddle.to_tensor(upstream, dtype))
    return [out.numpy(), *(each.grad.numpy() for each in inputs if not each.stop_gradient)]


def check(ours, plain, arrays, upstream, frozen=(), within=2e-5):
    found = results(ours, arrays, upstream, "float32", frozen)
    wanted = results(plain, arrays, upstream, "float64", frozen)
    for got, expected in zip(found, wanted, strict=True):
        assert got.shape == expected.shape
        assert np.abs(got - expected).max() <= within * max(1, np.abs(expected).max())
    paddle.seed(1)
    with paddle.no_grad():
        np.testing.assert_array_equal(ours(*map(paddle.to_tensor, arrays)).numpy(), found[0])


def mask(shape, rate):
    """What the kernels multiply by in `results`."""
    paddle.seed(1)
    return dropout(paddle.ones(shape), rate).astype("float64")


def a_shape(rng):
    return [*rng.integers(1, 14, rng.integers(3)).tolist(), int(rng.choice([1, 7, 33, 130, 700]))]


@pytest.mark.parametrize("seed", range(24))
def test_linear(seed):
    rng = np.random.default_rng(seed)
    shape, width = a_shape(rng), a_shape(rng)[-1]
    name, rate = list(ACTIVATIONS)[seed % 3], 0.3 * (seed % 2)
    x, weight, bias, upstream = normal(rng, shape, (shape[-1], width), width, [*shape[:-1], width])
    arrays = [x, weight * np.float32(2 / shape[-1] ** 0.5), bias][: 2 + (seed % 5 > 0)]
    kept = mask(upstream.shape, rate)
    check(
        lambda x, weight, bias=None: linear(x, weight, bias, name, rate),
        lambda x, weight, bias=0: ACTIVATIONS[name](paddle.matmul(x, weight) + bias) * kept,
        arrays,
        upstream,
        frozen=[seed % 4],
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("implemented", [True, False])
def test_linear_in_bfloat16_rounds_each_operand_and_nothing_else(seed, implemented, monkeypatch):
    rng = np.random.default_rng(seed)
    leading, (inputs, outputs) = a_shape(rng)[:-1], rng.integers(64, 200, 2).tolist()
    *arrays, upstream = normal(
        rng, [*leading, inputs], (inputs, outputs), outputs, [*leading, outputs]
    )
    if not implemented:
        stock = onednn.primitive
        lacking = lambda kind, *rest: None if kind == "matmul" else stock(kind, *rest)  # noqa: E731
        lacking.cache_clear = stock.cache_clear
        monkeypatch.setattr(onednn, "primitive", lacking)
    with bfloat16_cpu(), rules.lowering({"matmul"}):
        found = results(linear, arrays, upstream)
    x, weight, back = (rounded(each).astype(np.float64) for each in (*arrays[:2], upstream))
    of_weight = x.reshape(-1, inputs).T @ back.reshape(-1, outputs)
    of_bias = upstream.reshape(-1, outputs).sum(0, np.float64)
    for got, expected in zip(
        found, [x @ weight + arrays[2], back @ weight.T, of_weight, of_bias], strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=2e-5 * np.abs(expected).max())
        assert got.dtype == np.float32 and got.shape == expected.shape


def test_rounding_to_bfloat16_keeps_what_is_not_finite_and_pads_with_zeros():
    values = np.array([[np.nan, np.inf, -np.inf, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8]], np.float32)
    values.view(np.uint32)[0, 0] = 0x7FFFFFFF  # which a plain carry would turn into -0
    narrow = matrix(paddle.to_tensor(values), "bfloat16", varies=True).values
    found = onednn.cast(narrow, "float32").numpy()
    np.testing.assert_array_equal(found[0], [np.nan, np.inf, -np.inf, np.inf, 1, 1 + 2**-6])
    assert len(found) > 1 and not found[1:].any()


@pytest.mark.parametrize("seed", range(12))
def test_layer_norm(seed):
    rng = np.random.default_rng(seed)
    shape, rate = [*a_shape(rng)[:-1], int(rng.choice([5, 33, 384, 1100]))], 0.2 * (seed % 2)
    *arrays, upstream = normal(rng, shape, shape, shape[-1], shape[-1], shape)
    arrays[1] += 5
    kept = mask(shape, rate)

    def plain(x, residual, weight, bias):
        x = x * kept + residual
        x = x - x.mean(-1, keepdim=True)
        return x / ((x * x).mean(-1, keepdim=True) + 1e-3).sqrt() * weight + bias

    check(lambda *each: layer_norm(*each, 1e-3, rate), plain, arrays, upstream, [seed % 6])


@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    rng = np.random.default_rng(seed)
    heads, size, rate = int(rng.integers(1, 4)), int(rng.choice([3, 16, 32])), 0.25 * (seed % 2)
    asked = rng.choice([1, 2, 9, 17, 70], rng.integers(1, 5))
    asking = asked if seed % 3 else np.ones_like(asked)
    near, far = [(int(each.sum()), heads * size) for each in (asking, asked)]
    *arrays, upstream = normal(rng, near, far, far, near)
    arrays[0] *= 3
    kept = mask([len(asked), heads, -(-int((asking * asked).max()) // 16) * 16], rate)

    def plain(query, key, value):
        parts = [
            each.reshape([-1, heads, size]).transpose([1, 0, 2]).split(lengths.tolist(), 1)
            for each, lengths in ((query, asking), (key, asked), (value, asked))
        ]
        mixed = []
        for row, (q, k, v) in enumerate(zip(*parts, strict=True)):
            weights = F.softmax(paddle.matmul(q, k, transpose_y=True) / size**0.5)
            own = kept[row, :, : q.shape[1] * k.shape[1]].reshape(weights.shape)
            mixed.append(paddle.matmul(weights * own, v))
        return paddle.concat(mixed, 1).transpose([1, 0, 2]).reshape(near)

    ours = lambda *each: attention(*each, asking, asked, heads, rate)  # noqa: E731
    check(ours, plain, arrays, upstream, frozen=[seed % 5])


LENGTHS = np.array([40, 3, 57])
SQUARE = {
    "linear": lambda x, y: linear(x, y, y[0], "gelu", 0.1),
    "relu": lambda x, y: linear(x, y, None, "relu"),
    "LayerNorm": lambda x, y: layer_norm(x, y, x[0], y[0], 1e-5, 0.1),
    "attention": lambda x, y: attention(x, y, y, LENGTHS, LENGTHS, 4, 0.1),
}


@pytest.mark.parametrize("name", SQUARE)
def test_threads_and_views_change_no_bit(name, monkeypatch):
    *arrays, upstream = normal(np.random.default_rng(0), *[(100, 100)] * 3)
    monkeypatch.setattr(rows, "_TASK_VALUES", 1)
    wanted = results(SQUARE[name], arrays, upstream)
    turned = lambda x, y: SQUARE[name](x.T, y.T).T  # noqa: E731
    found = results(turned, [each.T.copy() for each in arrays], upstream.T.copy())
    np.testing.assert_array_equal(found[0].T, wanted[0])
    np.testing.assert_allclose([each.T for each in found], wanted, atol=1e-3)
    if name in ("LayerNorm", "attention"):  # MKL's large products promise no such thing
        before = openmp().omp_get_max_threads()
        openmp().omp_set_num_threads(3)
        try:
            np.testing.assert_array_equal(results(SQUARE[name], arrays, upstream), wanted)
        finally:
            openmp().omp_set_num_threads(before)


@pytest.mark.parametrize("name", SQUARE)
def test_a_nan_shows_in_the_output(name):
    x, y = normal(np.random.default_rng(0), *[(100, 100)] * 2)
    x[50, 50] = np.nan
    out = SQUARE[name](paddle.to_tensor(x), paddle.to_tensor(y)).numpy()
    assert np.isnan(out[50]).any() and np.isfinite(out[51:]).all()


@pytest.mark.parametrize("name", SQUARE)
def test_a_second_derivative_is_right_or_refused(name):
    *arrays, upstream = normal(np.random.default_rng(0), *[(100, 100)] * 3)

    def penalty(function):
        return lambda x, y: paddle.grad((function(x, y) ** 2).mean(), x, create_graph=True)[0]

    if name != "relu":
        with pytest.raises(Exception, match="FLEETTRAIN_TUNE=0"):
            results(penalty(SQUARE[name]), arrays, upstream)
        return
    found = results(penalty(SQUARE[name]), arrays, upstream)
    wanted = results(penalty(lambda x, y: F.relu(x @ y)), arrays, upstream, "float64")
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("name", SQUARE)
def test_paddle_grad_reaches_one_input_and_leaves_the_others(name):
    *arrays, upstream = normal(np.random.default_rng(0), *[(100, 100)] * 3)
    _, *wanted = results(SQUARE[name], arrays, upstream)
    inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    paddle.seed(1)
    out = SQUARE[name](*inputs)
    for each, expected in zip(inputs, wanted, strict=True):
        (found,) = paddle.grad(out, each, paddle.to_tensor(upstream), retain_graph=True)
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-4)
    assert all(each.grad is None for each in inputs)


def test_an_input_that_is_changed_in_place_is_refused():
    x, weight = paddle.ones([4, 4]), paddle.create_parameter([4, 4], "float32")
    out = linear(x, weight)
    x.scale_(2.0)
    with pytest.raises(Exception, match="changed in place"):  # Paddle wraps it in an OSError
        out.backward()


def test_dropout_is_fair_and_follows_the_seed():
    paddle.seed(3)
    first, second = (dropout(paddle.ones([500, 512]), 0.3).numpy() for _ in range(2))
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.7], rtol=1e-6)
    assert abs((first == 0).mean() - 0.3) < 0.005
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    paddle.seed(3)
    np.testing.assert_array_equal(dropout(paddle.ones([500, 512]), 0.3).numpy(), first)
