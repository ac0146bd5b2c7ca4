import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import FTRL, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError
from fleettrain.sparse.table.protocol import Spec
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table
from tests.sparse.towers import Towers, assert_close, plain_loop, rows


def textbook(gradients, alpha, beta, l1, l2):
    """Algorithm 1 of McMahan et al., 2013."""
    z, n, w = np.zeros((3, *gradients.shape[1:]))
    for g in gradients:
        z += g - (np.sqrt(n + g * g) - np.sqrt(n)) / alpha * w
        n += g * g
        with np.errstate(invalid="ignore"):
            w = np.where(
                abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2)
            )
        yield w


@pytest.mark.parametrize(("beta", "l1", "l2"), [(1, 1.5, 0.5), (0, 0, 0), (0.1, 0.7, 0)])
def test_tables_and_dense_parameters_follow_the_paper(beta, l1, l2):
    rng = np.random.default_rng(0)
    gradients = (rng.normal(size=(30, 9, 4)) * rng.integers(2, size=(30, 9, 1))).astype("f4")
    weight = paddle.create_parameter([9, 4], "float32", None, nn.initializer.Constant(0))
    optimizer, table = FTRL(0.3, [weight], l1=l1, l2=l2, beta=beta), Table(Spec(4))
    table.restart(2)
    for g, expected in zip(gradients, textbook(gradients, 0.3, beta, l1, l2), strict=True):
        (weight * paddle.to_tensor(g)).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        ids = np.flatnonzero(g.any(1))
        table.update(ids, g[ids], Rule("ftrl", 0.3, epsilon=beta, lasso=l1, ridge=l2))
        for found in (weight.numpy(), table.read(np.arange(9))):
            np.testing.assert_allclose(found, expected, 0, 1e-5)
            assert np.array_equal(found == 0, expected == 0)


def test_without_penalties_it_is_adagrad_from_any_weights_and_at_any_rates():
    def trained(make, sparse):
        model, rate = Towers(sparse), paddle.optimizer.lr.StepDecay(0.1, 2, 0.5)
        return plain_loop(model, make(rate, model.parameters()), rows(), 8, 2, rate)

    expected = trained(lambda rate, own: paddle.optimizer.Adagrad(rate, 0.5, own), False)
    assert_close(trained(lambda rate, own: FTRL(rate, own, beta=0.5), False), expected)
    found = trained(lambda rate, own: FTRL(rate, own, beta=0.5), True)
    assert_close({0: found["second.weight"]}, {0: expected["second.weight"]})


def test_it_resumes_exactly(tmp_path):
    def fit(epochs, *callbacks):
        model = Towers(True)
        optimizer = FTRL(0.5, model.parameters(), l1=0.1)
        Trainer(model, optimizer, callbacks=callbacks, progress=False).fit(rows(), epochs=epochs)
        return get_weights(model)

    fit(2, Checkpoint(tmp_path))
    assert_close(fit(4, Checkpoint(tmp_path)), fit(4), 0)


def test_a_negative_setting_is_refused():
    with pytest.raises(ConfigError, match="l1"):
        FTRL(0.1, [{"params": nn.Linear(1, 1).parameters(), "l1": -1}])
