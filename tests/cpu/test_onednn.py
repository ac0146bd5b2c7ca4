import numpy as np
import paddle
import pytest

from fleettrain.compat.tensors import to_numpy
from fleettrain.cpu import library, onednn, rules
from fleettrain.cpu.onednn import ANY, BIAS, DST, SRC, WEIGHTS, Layout
from tests.cpu.stand_in import bfloat16_cpu, rounded

pytestmark = pytest.mark.skipif(not library.available(), reason="needs oneDNN and AVX2")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_product_with_weights_in_the_order_that_onednn_chooses(dtype):
    rng = np.random.default_rng(0)
    x, w, b, y = (
        rounded(rng.normal(size=shape)) for shape in [(9, 70), (70, 33), (1, 33), (9, 33)]
    )
    expected = np.maximum(x.astype("float64") @ w + b + y, 0)
    x, w, b, y = map(paddle.to_tensor, (x, w, b, y))
    with bfloat16_cpu():
        free = Layout((70, 33), dtype, ANY)
        layouts = Layout((9, 70), dtype), free, Layout((1, 33)), Layout((9, 33))
        product = onednn.primitive("matmul", *layouts, then=("sum", "relu"))
        w = onednn.reorder(w, Layout((70, 33)), product.chosen(WEIGHTS, free))
        product.run({SRC: onednn.cast(x, dtype), WEIGHTS: w, BIAS: b, DST: y})
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-4)


def test_a_cast_rounds_to_the_nearest_even_bfloat16():
    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -0.1, 3.4e38, -np.inf, np.nan, 0])
    result = onednn.cast(paddle.to_tensor(values), "bfloat16")
    expected = [1, 1 + 2**-6, -0.10009765625, np.inf, -np.inf, np.nan, 0]
    np.testing.assert_array_equal(to_numpy(result), expected)


def test_when_the_kernels_apply(monkeypatch):
    x = paddle.ones([2, 3])
    assert rules.applies(x, None)
    assert not any(map(rules.applies, [x.astype("float64"), paddle.ones([0, 3]), x.numpy()]))
    view = x.t()
    assert rules.contiguous(view).is_contiguous() and not view.is_contiguous()
    with rules.lowering({"matmul"}):
        assert (rules.precision("matmul"), rules.precision("conv2d")) == ("bfloat16", "float32")
    assert not rules.lowered()
    monkeypatch.setenv("FLEETTRAIN_TUNE", "0")
    assert not rules.applies(x)
