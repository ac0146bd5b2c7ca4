"""Fused layers under Paddle's reducer, which must find every gradient behind them."""

import numpy as np
import paddle
import pytest

from fleettrain import Trainer
from fleettrain.core.weights import get_weights
from fleettrain.cpu import rows, rules, update
from fleettrain.utils.patching import patched
from tests import jobs
from tests.cpu.test_fusion import bert, texts

pytestmark = pytest.mark.skipif(not rules.usable(), reason="needs the oneDNN of Linux on x86")


def trained():
    model = bert()
    clip = paddle.nn.ClipGradByGlobalNorm(0.5)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=clip)
    with patched(rows, "FEWEST_VALUES", 0), patched(update, "FEWEST_WEIGHTS", 0):
        Trainer(model, optimizer).fit(texts(13), global_batch_size=6)
    return get_weights(model)


def test_two_ranks_give_the_weights_of_one():
    wanted, first = trained(), get_weights(bert())
    assert not np.allclose(wanted["blocks.0.dense.up.weight"], first["blocks.0.dense.up.weight"])
    for found in jobs.call(trained, 2):
        for name, weight in wanted.items():
            np.testing.assert_allclose(found[name], weight, atol=1e-5, err_msg=name)
