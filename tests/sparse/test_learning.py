"""Tables under the Trainer in one process, against dense layers in a plain loop."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle import optimizer as opt
from paddle.regularizer import L1Decay, L2Decay

from fleettrain import FTRL, Callback, Trainer
from fleettrain.callbacks import AMP, Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError, DataError
from tests import jobs, simulated
from tests.sparse.towers import Towers, assert_close, plain_loop, rows

DATA = rows()


def groups(model, **first):
    rest = [*model.second.parameters(), *model.out.parameters()]
    return [{"params": model.first.parameters(), "learning_rate": 0.5, **first}, {"params": rest}]


def with_all(kind, rate=0.05, **options):
    return lambda model: kind(learning_rate=rate, parameters=model.parameters(), **options)


OPTIMIZERS = {
    "sgd": with_all(opt.SGD),
    "sgd l1": with_all(opt.SGD, weight_decay=L1Decay(0.1)),
    "momentum": with_all(opt.Momentum, 0.02, weight_decay=0.1, rescale_grad=0.5),
    "nesterov": with_all(opt.Momentum, 0.02, use_nesterov=True, weight_decay=L1Decay(0.1)),
    "adagrad": with_all(opt.Adagrad, initial_accumulator_value=0.3, epsilon=0.01),
    "adam": with_all(opt.Adam, beta1=0.8, beta2=0.9, epsilon=0.01, weight_decay=L2Decay(0.1)),
    "adamw": with_all(opt.AdamW, weight_decay=0.5),
    "adamw spared": with_all(opt.AdamW, weight_decay=0.5, apply_decay_param_fun=lambda _: False),
    "adam groups": lambda m: opt.Adam(0.05, parameters=groups(m, beta1=0.5, weight_decay=0.2)),
    "adamw groups": lambda m: opt.AdamW(0.05, parameters=groups(m, weight_decay=0.7)),
    "momentum groups": lambda m: opt.Momentum(0.02, 0.9, groups(m, momentum=0.3, weight_decay=0.2)),
    "left out": lambda m: opt.Adam(0.05, parameters=m.out.parameters()),
    "clip value": with_all(opt.SGD, grad_clip=nn.ClipGradByValue(0.1, -0.02)),
    "clip norm": with_all(opt.SGD, grad_clip=nn.ClipGradByNorm(0.1)),
    "clip global": with_all(opt.Momentum, grad_clip=nn.ClipGradByGlobalNorm(0.3)),
    "rmsprop": with_all(opt.RMSProp, 0.01, momentum=0.5, grad_clip=nn.ClipGradByGlobalNorm(0.3)),
    "adamax groups": lambda m: opt.Adamax(0.05, parameters=groups(m, beta1=0.5)),
    "adadelta": with_all(opt.Adadelta, 1.0, weight_decay=0.1),
    "ftrl": with_all(FTRL, 0.5, l1=0.05, l2=0.2, beta=0.5),
    "ftrl groups": lambda m: FTRL(0.5, groups(m, l1=0.1, beta=1.0, weight_decay=0.2), l2=0.1),
    "lamb": with_all(opt.Lamb),
}
if "amsgrad" in opt.Adam.__init__.__code__.co_varnames:
    OPTIMIZERS["amsgrad"] = with_all(opt.Adam, beta2=0.5, amsgrad=True)


def fit(model, optimizer, epochs=2, batch_size=8, **options):
    trainer = Trainer(model, optimizer, progress=False, **options)
    trainer.fit(DATA, epochs=epochs, batch_size=batch_size, shuffle=False)
    return get_weights(model)


def expected(make, **options):
    dense = Towers(False, **options)
    return plain_loop(dense, make(dense), DATA, 8, epochs=2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rows_move_as_the_optimizer_moves_a_dense_layer(name):
    model = Towers(True)
    assert_close(fit(model, OPTIMIZERS[name](model)), expected(OPTIMIZERS[name]))
    assert type(model.first) is nn.Embedding


def test_a_parameters_own_settings_count():
    def settings():
        return {"weight_attr": paddle.ParamAttr(None, None, 0.3, L2Decay(0.5), need_clip=False)}

    model, make = Towers(True, **settings()), OPTIMIZERS["clip global"]
    assert_close(fit(model, make(model)), expected(make, **settings()))


def test_rows_that_a_step_does_not_see_stay_as_they_are():
    model = nn.Embedding(3, 1, sparse=True)
    model.weight.set_value(np.ones((3, 1), "f4"))
    optimizer = opt.AdamW(0.1, parameters=model.parameters(), weight_decay=0.5)
    trainer = Trainer(model, optimizer, loss=lambda out, _: out.mean(), progress=False)
    trainer.fit((np.array([0, 1]), np.zeros(2)), batch_size=1, shuffle=False)
    second_step = 0.1 * (0.1 / (1 - 0.9**2)) / np.sqrt(0.001 / (1 - 0.999**2))
    assert model.weight.numpy()[:, 0] == pytest.approx([0.95 - 0.1, 0.95 - second_step, 1], 1e-4)


class LossScale(Callback):
    """What AMP does on a GPU, with an overflow in one step's table gradients alone."""

    def __init__(self, overflow_at=None):
        self.overflow_at, self.skipped = overflow_at, []

    def on_step_start(self, state):
        def overflow(_layer, _inputs, output):
            output.register_hook(lambda gradient: gradient * float("inf"))
            hook.remove()
            return output * 1

        if state.step == self.overflow_at and state.rank == state.world_size - 1:
            hook = state.model.second.register_forward_post_hook(
                lambda layer, inputs, output: overflow(layer, inputs, output * 1)
            )

    def on_backward_start(self, state):
        state.backward_loss = state.backward_loss * 1024

    def on_gradients(self, state):
        if not all([g.scale_(1 / 1024).isfinite().all() for g in state.gradients()]):  # noqa: C419
            self.skipped.append(state.step)
            state.skip_update()


def test_accumulation_a_scheduler_and_a_loss_scale():
    def make(model):
        rate, clip = opt.lr.ExponentialDecay(0.1, 0.7), nn.ClipGradByGlobalNorm(0.5)
        return opt.Momentum(rate, parameters=model.parameters(), grad_clip=clip), rate

    model, dense, scale = Towers(True), Towers(False), LossScale(overflow_at=0)
    found = fit(model, make(model)[0], 1, 4, accumulate=2, callbacks=[scale])
    optimizer, rate = make(dense)
    assert_close(found, plain_loop(dense, optimizer, [f[8:] for f in DATA], 8, scheduler=rate))
    assert scale.skipped == [0]


@pytest.mark.parametrize("name", ["adam", "adamax groups"])
def test_state_lasts_through_another_fit_and_through_a_checkpoint(name, tmp_path):
    make = OPTIMIZERS[name]
    model = Towers(True)
    optimizer = make(model)
    fit(model, optimizer, 1)
    unbroken = fit(model, optimizer, 1)
    assert_close(unbroken, expected(make))
    for epochs in (1, 2):
        model = Towers(True)
        resumed = fit(model, make(model), epochs, callbacks=[Checkpoint(tmp_path)])
    assert_close(resumed, unbroken, 0)


def test_callbacks_read_and_write_the_true_weights():
    class Meddler(Callback):
        def on_epoch_end(self, state):
            self.copy = copy.deepcopy(state.model)
            state.model.first.weight.set_value(state.model.first.weight.numpy() * 0.5)

        def on_step_end(self, state):
            self.saved = get_weights(state.model)

    make, results = OPTIMIZERS["adam"], []
    for sparse in (True, False):
        model, meddler = Towers(sparse), Meddler()
        results.append([fit(model, make(model), callbacks=[meddler]), meddler.saved])
        results[-1].append({"output": meddler.copy(paddle.to_tensor(DATA[0])).numpy()})
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted)


def test_a_subclass_keeps_its_forward():
    class Doubled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    model, dense, make = Towers(True), Towers(False), OPTIMIZERS["sgd"]
    for each in (model, dense):
        object.__setattr__(each.second, "__class__", Doubled)
    assert_close(fit(model, make(model)), plain_loop(dense, make(dense), DATA, 8, epochs=2))


@pytest.mark.parametrize("way", ["attribute", "list", "shared"])
def test_a_weight_that_is_also_used_directly_is_refused(way):
    class Tied(Towers):
        def forward(self, ids):
            weight = self.first.weight if way == "attribute" else hidden[0]
            return super().forward(ids) + weight.sum()

    model = Tied(True)
    hidden, before = [model.first.weight], get_weights(model)
    if way == "shared":
        model.out.tied = model.first.weight
        before = get_weights(model)
    with pytest.raises(ConfigError, match=r"'first' .* sparse=False"):
        fit(model, None)
    assert_close(get_weights(model), before, 0)


def test_an_id_past_the_last_row_is_named():
    with pytest.raises(DataError, match="'first' has rows 0 to 5, but got the id 6"):
        Trainer(Towers(True), progress=False).fit((DATA[0] + 1, DATA[1]))


def test_compile_is_left_off():
    model, make = Towers(True), OPTIMIZERS["sgd"]
    assert_close(fit(model, make(model), compile=True), expected(make))


def off_the_host():
    found, amp = {}, AMP(init_scale=256.0, black_list=["matmul", "matmul_v2", "linear"])
    for name in ("clip global", "adadelta"):
        paddle.set_device("cpu")  # for the same first weights
        model = Towers(True)
        found[name] = fit(model, OPTIMIZERS[name](model), device="sim")
        assert not model.first.weight.place.is_cpu_place()
    for sparse in (True, False):
        paddle.set_device("cpu")
        model, callbacks = Towers(sparse), [copy.copy(amp)]
        found[str(sparse)] = fit(model, OPTIMIZERS["sgd"](model), callbacks=callbacks, device="sim")
    return found


def test_on_a_device_and_with_a_real_loss_scale():
    # The simulated device has no kernel that copies a slice.
    (found,) = jobs.call(off_the_host, [{**simulated.variables(), "FLAGS_use_stride_kernel": "0"}])
    for name in ("clip global", "adadelta"):
        assert_close(found[name], expected(OPTIMIZERS[name]))
    assert_close(found["True"], found["False"])
    assert_close(found["True"], expected(OPTIMIZERS["sgd"]), 0.01)


def test_an_optimizer_that_needs_whole_parameters_is_refused():
    model = Towers(True)
    with pytest.raises(ConfigError, match="LBFGS needs whole parameters"):
        fit(model, opt.LBFGS(parameters=model.parameters()))
