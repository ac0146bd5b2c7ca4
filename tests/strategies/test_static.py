"""`Static` in one process."""

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer

from fleettrain import Trainer
from fleettrain.callbacks import AMP, EMA, Callback, Checkpoint, EarlyStopping, Recompute, VisualDL
from fleettrain.compat.tensors import wrap
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError, DataError, NonFiniteError
from fleettrain.strategies import Static
from fleettrain.strategies.static.options import check_run
from tests.strategies import static_cases as cases
from tests.strategies.static_cases import (
    BATCH,
    CASES,
    ON_FLEET,
    X,
    Y,
    assert_close,
    fit,
    mlp,
    needs_fleet,
    options,
    plain_loop,
)


def same_as_plain(model, make=cases.momentum, **arguments):
    assert_close(
        fit(model(), make, batch=11, **arguments)["weights"], plain_loop(model(), make, 11)
    )


def run(model, strategy, make=cases.adam, epochs=2, **arguments):
    trainer = Trainer(model, make(model), strategy=strategy, progress=False, **arguments)
    return trainer, trainer.fit((X, Y), (X[:9], Y[:9]), epochs=epochs, batch_size=11)


@pytest.mark.parametrize("name", CASES)
def test_equals_a_plain_loop(name):
    static, plain = CASES[name]
    assert_close(static()["weights"], plain())


@pytest.mark.parametrize("name", ["Adagrad", "RMSProp", "Adamax", "Adadelta", "Lamb"])
def test_other_optimizers(name):
    same_as_plain(mlp, lambda m: getattr(optimizer, name)(0.01, parameters=m.parameters()))


@pytest.mark.parametrize("clip", [nn.ClipGradByValue(0.02), nn.ClipGradByGlobalNorm(0.1)])
def test_a_parameters_own_settings(clip):
    def model():
        paddle.seed(0)
        decay = paddle.regularizer.L1Decay(0.02)
        own = paddle.ParamAttr(learning_rate=0.3, regularizer=decay, need_clip=False)
        return mlp(nn.Linear(8, 8, own))

    same_as_plain(
        model,
        lambda m: optimizer.Momentum(0.1, 0.9, m.parameters(), weight_decay=0.01, grad_clip=clip),
    )


def test_gradient_merge_without_avg_adds_the_batches():
    summed = fit(mlp(), cases.sgd, fleet_strategy=cases.merge(2, avg=False), batch=11)
    assert_close(
        summed["weights"], plain_loop(mlp(), lambda m: optimizer.SGD(0.2, m.parameters()), 22)
    )


class Middle(nn.Layer):
    def __init__(self, function, make=None):
        super().__init__()
        paddle.seed(0)
        self.function, self.inner = function, make and make()
        self.register_buffer("count", paddle.zeros([1]))

    def forward(self, x):
        return self.function(self, x)


def counting(layer, x):
    layer.count = layer.count + 1
    return x * layer.count


def without_gradient(layer, x):
    with paddle.no_grad():
        gate = x * 2
    return x * gate


def through(layer, x):
    return layer.inner(x)


MIDDLES = {
    "batch norm": (through, lambda: nn.BatchNorm1D(8)),
    "weight norm": (through, lambda: nn.utils.weight_norm(nn.Linear(8, 8))),
    "lstm": (lambda layer, x: layer.inner(x.reshape([-1, 2, 4]))[0][:, -1], lambda: nn.LSTM(4, 8)),
    "a buffer that changes": (counting,),
    "no_grad": (without_gradient,),
    "the batch size": (lambda _, x: x / x.shape[0],),
    "a size from the data": (lambda _, x: x * x[x > 0].sum() / x[x > 0].shape[0],),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_tracing_keeps_the_meaning_of(name):
    same_as_plain(lambda: mlp(Middle(*MIDDLES[name])))


def branching(layer, x):
    return x if x.sum() > 0 else -x


def reading(layer, x):
    return x * x.sum().item()


def to_numpy(layer, x):
    return x * float(x.numpy().sum())


def assigning(layer, x):
    x[:, 0] = 0


def in_place(layer, x):
    layer.count.add_(paddle.ones([1]))


@pytest.mark.parametrize("function", [branching, reading, to_numpy, assigning, in_place])
def test_what_cannot_be_traced_is_named_and_leaves_a_dynamic_model(function):
    model = mlp(Middle(lambda layer, x: (function(layer, x), x)[1]))
    before = get_weights(model)
    with pytest.raises(
        ConfigError, match=rf"test_static.py:{function.__code__.co_firstlineno + 1},"
    ):
        fit(model, cases.sgd)
    assert paddle.in_dynamic_mode()
    assert_close(get_weights(model), before, 0)
    cases.loss_on(model, slice(4)).backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_numpy_randomness_in_the_model_is_refused():
    with pytest.raises(ConfigError, match=r"paddle\.rand"):
        fit(mlp(Middle(lambda _, x: x * np.random.rand())), cases.sgd)


def test_passes_that_train_other_parameters_are_refused():
    branch = Middle(
        lambda layer, x: x if x.shape[0] == 1 else layer.inner(x), lambda: nn.Linear(8, 8)
    )
    with pytest.raises(ConfigError, match="same parameters"):
        fit(mlp(branch), cases.sgd, accumulate=2)


def test_a_plug_in_device_is_refused():
    trainer = Trainer(mlp(), strategy=Static())
    trainer.state.device = "npu:0"
    with pytest.raises(ConfigError, match="not on npu:0"):
        check_run(trainer.state)


def test_bad_labels_get_their_usual_message():
    with pytest.raises(DataError, match="outside the model's 3 classes"):
        fit(mlp(), cases.sgd, (X, Y + 3))


def test_nan_stops_before_the_update():
    model, spoiled = mlp(), X.copy()
    spoiled[0] = np.nan
    with pytest.raises(NonFiniteError, match="step 1"):
        fit(model, cases.adam, (spoiled, Y))
    assert_close(get_weights(model), get_weights(mlp()), 0)


class Unfreeze(Callback):
    def on_epoch_start(self, state):
        state.model[0].weight.stop_gradient = state.epoch == 0


def test_callbacks_and_metrics_are_as_in_the_dynamic_graph(tmp_path):
    (static, history), (dynamic, expected) = (
        run(
            mlp(nn.BatchNorm1D(8), nn.Dropout(0.2)),
            strategy,
            cases.momentum,
            callbacks=[EMA(0.5), AMP(), EarlyStopping("val_loss"), Unfreeze(), VisualDL(tmp_path)],
            compile=bool(strategy),
        )
        for strategy in (Static(), None)
    )
    assert history == [pytest.approx(epoch, abs=1e-5) for epoch in expected]
    assert_close(get_weights(static.model), get_weights(dynamic.model))


@pytest.mark.parametrize("order", [(Static, None), (None, Static)], ids=["to dynamic", "to static"])
def test_a_checkpoint_moves_between_static_and_dynamic(order, tmp_path):
    for epochs, kind in enumerate(order, 1):
        trainer, _ = run(
            mlp(), kind and kind(), cases.scheduled, epochs, callbacks=[Checkpoint(tmp_path)]
        )
    whole, _ = run(mlp(), None, cases.scheduled)
    assert_close(get_weights(trainer.model), get_weights(whole.model))


def test_fit_goes_on_and_the_model_exports(tmp_path):
    model = mlp()
    trainer = Trainer(model, cases.adam(model), strategy=Static(), progress=False)
    for _ in range(2):
        trainer.fit((X, Y), batch_size=BATCH, shuffle=False)
    assert_close(get_weights(model), plain_loop(mlp(), cases.adam))
    trainer.export(tmp_path / "model")
    assert list(tmp_path.rglob("*.pdiparams"))


@needs_fleet
def test_recompute_counts_each_batch_once_in_the_statistics():
    def model():
        return mlp(nn.Sequential(nn.BatchNorm1D(8), nn.ReLU()))

    same_as_plain(model, callbacks=[Recompute("1")])


@needs_fleet
def test_recomputed_dropout_repeats_its_mask_and_follows_the_seed():
    def step():
        paddle.seed(0)
        block = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 1, bias_attr=False))
        model = nn.Sequential(nn.Linear(5, 8), block)
        before = block[1].weight.numpy()
        result = fit(
            model,
            cases.sgd,
            batch=22,
            epochs=1,
            loss=lambda y, _: y.mean(),
            callbacks=[Recompute("1")],
        )
        gradient = (before - block[1].weight.numpy()) / 0.1
        return result["history"][0]["loss"], (gradient * before).sum()

    # The loss is linear in that weight, so the two agree only if both passes had one mask.
    loss, from_gradient = step()
    assert loss == pytest.approx(from_gradient, abs=1e-5)
    assert step()[0] == loss


@needs_fleet
def test_lamb_equals_paddles_dynamic_lamb():
    def make(kind):
        rate = optimizer.lr.StepDecay(0.02, 2, 0.5)
        return lambda model: kind(rate, epsilon=1e-8, parameters=model.parameters())

    static = fit(mlp(), make(optimizer.Adam), fleet_strategy=options(lamb=True))
    assert_close(static["weights"], plain_loop(mlp(), make(optimizer.Lamb)))


@needs_fleet
def test_lars_scales_each_step_to_its_weights():
    lars = options(lars=True, lars_configs={"lars_coeff": 0.5, "lars_weight_decay": 0.01})
    static = fit(mlp(), cases.momentum, fleet_strategy=lars, batch=22, epochs=1)
    model = mlp()
    cases.loss_on(model, slice(None)).backward()
    weight, gradient = model[0].weight.numpy(), model[0].weight.grad.numpy()
    size = np.linalg.norm(weight)
    rate = 0.1 * 0.5 * size / (np.linalg.norm(gradient) + 0.01 * size)
    expected = weight - rate * (gradient + 0.01 * weight)
    np.testing.assert_allclose(static["weights"]["0.weight"], expected, atol=1e-5)


class Spy(Callback):
    def on_gradients(self, state):
        pass


def grouped(model):
    return optimizer.SGD(0.1, [{"params": model.parameters()}])


def decayed(model):
    return optimizer.Momentum(0.1, parameters=model.parameters(), weight_decay=0.1)


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"amp": True}, {}, "ignore amp.*AMP callback"),
        ({"dgc": True}, {}, "ignore dgc.*local_sgd_steps"),
        ({"sharding": True}, {}, "ignore sharding.*shard_optimizer"),
        ({"sync_batch_norm": True}, {}, "ignore sync_batch_norm"),
        ({"nccl_comm_num": 2}, {}, "ignore nccl_comm_num"),
        ({"use_hierarchical_allreduce": True}, {}, "ignore use_hierarchical_allreduce"),
        ({"pipeline": True}, {}, "ignore pipeline"),
        ({"localsgd": True, "dgc": True}, {}, "cannot combine localsgd with dgc"),
        ({"localsgd": True, "lamb": True}, {}, "cannot combine localsgd with lamb"),
        ({"localsgd": True}, {"accumulate": 2}, "cannot combine localsgd with gradient_merge"),
        ({"amp": True, "dgc": True}, {}, "cannot combine amp with dgc"),
        ({"lamb": True}, {}, "needs Adam" if ON_FLEET else r"paddle\.optimizer\.Lamb"),
        ({"lars": True}, {"make": decayed}, "lars_weight_decay" if ON_FLEET else "ignore lars"),
        ({"localsgd": True}, {"make": cases.adam}, "needs SGD" if ON_FLEET else "local_sgd_steps"),
        ({"recompute": True}, {}, "no checkpoints" if ON_FLEET else "Recompute callback"),
        ({"gradient_merge": True}, {"accumulate": 3}, "k_steps=1"),
        ({}, {"callbacks": [Spy()]}, r"Spy\.on_gradients"),
        ({}, {"make": grouped}, "parameter groups"),
        ({}, {"make": lambda m: optimizer.LBFGS(parameters=m.parameters())}, "LBFGS"),
    ],
)
def test_refused_before_training(fields, arguments, message):
    model = mlp()
    with pytest.raises(ConfigError, match=message):
        fit(model, fleet_strategy=options(**fields), **{"make": cases.sgd, **arguments})
    assert_close(get_weights(model), get_weights(mlp()), 0)


def test_the_executor_is_never_fed_numpys_memory(monkeypatch):
    """Freeing that memory needs the GIL, which can deadlock the end of `fit`."""
    batches, fed = [], []
    feed = paddle.base.core.set_feed_variable

    def recorded(scope, tensor, *slot):
        fed.append(tensor._ptr() in [batch.get_tensor()._ptr() for batch in batches])
        feed(scope, tensor, *slot)

    def wrapped(array):
        batches.append(wrap(array))
        return batches[-1]

    monkeypatch.setattr(paddle.base.core, "set_feed_variable", recorded)
    for module in ("trainer.feed", "strategies.static.graph"):
        monkeypatch.setattr(f"fleettrain.{module}.wrap", wrapped)
    fit(mlp(), cases.sgd, epochs=1)
    assert len(fed) == len(batches) > 0
    assert not any(fed)


def test_a_field_that_nothing_reads_makes_no_new_trace():
    model, traced = mlp(), []
    model.register_forward_pre_hook(lambda *_: traced.append(not paddle.in_dynamic_mode()) or None)
    names = np.array([f"row {row}" for row in range(len(Y))])
    fit(model, cases.sgd, {"name": names, "input": X, "label": Y})
    assert sum(traced) == 2  # the full batches, and the short last one
