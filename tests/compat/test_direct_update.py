import paddle
import pytest

from fleettrain import Trainer
from fleettrain.compat.optimizers.direct_update import direct_update
from tests import plain


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam", "AdamW"])
def test_common_optimizers_skip_paddles_step_and_stay_usable(name, monkeypatch):
    kind, data, ours, theirs = (
        getattr(paddle.optimizer, name),
        plain.classes(),
        plain.mlp(),
        plain.mlp(),
    )
    optimizer = kind(0.01, parameters=ours.parameters())
    with monkeypatch.context() as patch:
        patch.setattr(kind, "step", None)
        Trainer(ours, optimizer).fit(data, batch_size=10, shuffle=False)
    expected = plain.loop(theirs, kind(0.01, parameters=theirs.parameters()), data, 10, epochs=2)
    plain.assert_close(plain.loop(ours, optimizer, data, 10), expected, 1e-6)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_parameters_own_rate_counts(name):
    kind, data, models = (
        getattr(paddle.optimizer, name),
        plain.classes(),
        [plain.mlp(), plain.mlp()],
    )
    for model in models:
        model.parameters()[0].optimize_attr = {"learning_rate": 5.0}
    ours, theirs = (kind(0.01, parameters=model.parameters()) for model in models)
    Trainer(models[0], ours).fit(data, batch_size=10, shuffle=False)
    plain.assert_close(plain.weights(models[0]), plain.loop(models[1], theirs, data, 10), 1e-6)


def test_a_paddle_that_was_not_tested_gets_the_public_call(monkeypatch):
    parameters = paddle.nn.Linear(2, 2).parameters()
    arguments = paddle.optimizer.Adam(parameters=parameters), parameters, parameters
    monkeypatch.setattr(paddle, "__version__", "3.3.1")
    assert direct_update(*arguments)
    monkeypatch.setattr(paddle, "__version__", "3.4.0")
    assert direct_update(*arguments) is None
