"""Own steps, several optimizers and `all_gather` give on ranks what they give in one process."""

import contextlib
import functools
import os

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from examples import contrastive, gan
from fleettrain import Callback, all_gather
from fleettrain.callbacks import Checkpoint, Recompute
from fleettrain.errors import ConfigError
from fleettrain.strategies import DataParallel, ParameterServer, Static
from tests import jobs, plain
from tests.steps import cases
from tests.steps.cases import GAN, IDS, Clicks, Towers, X, Y, Z
from tests.steps.test_own_steps import Generates, TakesLabels
from tests.strategies import ps_jobs

# In batches of 5, the shares are uneven, and the last batch has one row.
PAIRS = X[:11], Z[:11], Y[:11]


class Rolled(Callback):
    def on_batch(self, state):
        x, y = state.batch
        rows, start = all_gather(x, return_start=True)
        state.batch = x + rows.roll(1, 0)[start : start + len(x)], y


def resumed(make, data, folder, **options):
    with contextlib.suppress(cases.Crashed):
        callbacks = [Checkpoint(folder, every_steps=2), cases.Crash()]
        cases.fit(make(), data, 5, callbacks=callbacks, **options)
    return cases.fit(make(), data, 5, callbacks=[Checkpoint(folder)], **options)


def towers(name, data=PAIRS, net=None, rows=5, **options):
    metrics = ["accuracy"] if name.endswith("rows") else []
    return cases.fit(Towers(name, net), data, rows, metrics=metrics, **options)


def with_options():
    net = plain.mlp(nn.BatchNorm1D(8, epsilon=0.1))
    data = [field[:8] for field in PAIRS]  # the last batch has two rows
    return towers("own_rows", tuple(data), net, 6, strategy=DataParallel(sync_batch_norm=True))


class InForward(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = plain.mlp()

    def forward(self, x):
        return self.net(x) - all_gather(self.net(x)).max(0)

    def make_optimizer(self, schedule):
        return plain.momentum(self)


def in_forward(**options):
    model = nn.Sequential(InForward(), nn.Linear(3, 3))
    result = cases.fit(model, (X[:11], Y[:11]), 5, plain.momentum(model), **options)
    predicted = cases.trainer(model).predict(X[:11], global_batch_size=5)
    return {**result, "weights": {**result["weights"], "predicted": predicted}}


def generates():
    result = cases.fit(model := Generates(), (X[:7], Y[:7]), metrics=["accuracy"])
    predicted = cases.trainer(model).predict(X[:7], global_batch_size=6)
    return {**result, "weights": {**result["weights"], "predicted": predicted}}


def example(module):
    trainer, history = module.train(max_steps=3, held_out=41)
    return {"weights": plain.weights(trainer.model), "history": history}


def click_and_sale(output, label):
    """Only the clicked rows count for the sale, and a rank may have none."""
    clicked = (label > 0).astype("float32")
    click = F.binary_cross_entropy_with_logits(output[:, 0], clicked)
    sale = ((output[:, 1] - label.astype("float32")).square() * clicked).sum()
    sale = sale / clicked.sum().clip(min=1)
    return {"loss": click + 0.3 * sale + 0.1, "click": click, "sale": sale}


def picked(output, label):
    return F.cross_entropy(output, label) + output[label < 2].square().mean()


def two_heads_or_nothing(output, label):
    if not (real := label > 0).any():
        return output.sum() * 0
    return F.cross_entropy(output[real], label[real]) + output[real].square().mean()


def dice_of_all_ranks(output, label):
    chance, hot = F.softmax(output), F.one_hot(label, 3)
    sums = all_gather(paddle.stack([(chance * hot).sum(0), (chance + hot).sum(0)])[None]).sum(0)
    ignoring = F.cross_entropy(output, label, ignore_index=0)
    return ignoring + 1 - ((2 * sums[0] + 1) / (sums[1] + 1)).mean()


SALES = X[:11], np.array([1, 2, 0, 0, 1, 0, 0, 0, 2, 1, 1])
UNEVEN = {f.__name__: f for f in (click_and_sale, picked, two_heads_or_nothing, dice_of_all_ranks)}


def uneven(loss, data=SALES, **options):
    model = plain.mlp()
    return cases.fit(model, data, 5, plain.momentum(model), loss=loss, metrics=[], **options)


SHARDED = DataParallel(shard_optimizer=True)
CLICKS, NOISE = (IDS[:11], Y[:11]), (X[:11], Z[:11])
SAME = {
    **{name: lambda name=name: towers(name) for name in cases.LOSSES},
    **{name: functools.partial(uneven, loss) for name, loss in UNEVEN.items()},
    "weighted sales": lambda: uneven(
        lambda *fields: click_and_sale(*fields)["loss"],
        {"x": SALES[0], "y": SALES[1], "sample_weight": abs(Z[:11, 0])},
    ),
    "accumulated": lambda: towers("all_rows", accumulate=3),
    "gathered tables": lambda: towers("own_rows", (IDS[:11], IDS[11:22]), Clicks(hashed=True)),
    "batch norm": with_options,
    "in forward": in_forward,
    "recomputed": lambda: in_forward(callbacks=[Recompute(InForward)]),
    "on_batch": lambda: cases.fit(
        plain.mlp(), (X[:11], Y[:11]), 5, accumulate=3, callbacks=[Rolled()]
    ),
    "turns": lambda: cases.fit(cases.Shared(), NOISE, 5),
    "sharded turns": lambda: cases.fit(GAN(), NOISE, 5, strategy=SHARDED, accumulate=2),
    "one loss": lambda: cases.fit(Clicks(hashed=True), CLICKS, 5),
    "table in turns": lambda: cases.fit(cases.ClicksInTurns(hashed=True), CLICKS, 5),
    "own loss": lambda: cases.fit(TakesLabels("tuple"), (X[:7], Y[:7])),
    "own steps": generates,
    "examples/gan.py": lambda: example(gan),
    "examples/contrastive.py": lambda: example(contrastive),
}
RESUMED = {
    "turns": (cases.Shared, NOISE, {}),
    "sharded": (GAN, NOISE, {"strategy": SHARDED}),
    "local SGD": (GAN, NOISE, {"strategy": DataParallel(local_sgd_steps=2)}),
    "tables": (lambda: cases.ClicksInTurns(hashed=True), CLICKS, {}),
}


class OnlyMain(Towers):
    def training_step(self, batch):
        output = self(batch[0])
        return (all_gather(output) if os.environ["PADDLE_TRAINER_ID"] == "0" else output).mean()


class Ragged(Towers):
    def training_step(self, batch):
        return all_gather(cases.scores(self(batch[0]), self(batch[0]))).mean()


REFUSED = {
    "has left it out": lambda: cases.fit(OnlyMain("mixed"), PAIRS),
    "Pad any other size": lambda: cases.fit(Ragged("mixed"), PAIRS, 5),
    "under local SGD": lambda: towers("mixed", strategy=DataParallel(local_sgd_steps=2)),
    "cannot take turns": lambda: cases.fit(GAN(), NOISE, strategy=ParameterServer("geo")),
    "mode='async' or 'geo'": lambda: towers("mixed", strategy=ParameterServer("async")),
}


def on_three(folder):
    results = {name: run() for name, run in SAME.items()}
    for name, (make, data, options) in RESUMED.items():
        whole = cases.fit(make(), data, 5, **options)
        results[f"resumed {name}"] = whole, resumed(make, data, f"{folder}/{name}", **options)
    for mode in "async", "geo":
        results[mode] = cases.fit(Clicks(), (IDS, Y), strategy=ParameterServer(mode))
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    results["outside"] = all_gather(paddle.full([2, 1], rank)[: 2 - rank]).numpy()
    for message, run in REFUSED.items():
        with pytest.raises(ConfigError) as error:
            run()
        results[message] = str(error.value)
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return jobs.call(on_three, ps_jobs.colocated(3), str(tmp_path_factory.mktemp("steps")))


def assert_same(found, expected):
    plain.assert_close(found["weights"], expected["weights"])
    assert found["history"] == [pytest.approx(each, abs=1e-5) for each in expected["history"]]


@pytest.mark.parametrize("name", SAME)
def test_three_ranks_equal_one_process(ranks, name):
    expected = SAME[name]()
    for results in ranks:
        assert_same(results[name], expected)


@pytest.mark.parametrize("name", ["all_rows", "own_rows", "mixed", "no_mean"])
def test_gathering_in_one_process_equals_a_plain_loop(name):
    def loss(model, batch):
        return model.compute(model, batch, cases.alone)["loss"]

    model = Towers(name)
    expected = cases.loop(model, PAIRS, loss, [model.make_optimizer()], 5)
    plain.assert_close(towers(name)["weights"], expected)


@pytest.mark.parametrize("name", UNEVEN)
def test_means_over_different_things_equal_a_plain_loop_on_three_ranks(ranks, name):
    def loss(model, batch):
        result = UNEVEN[name](model(batch[0]), batch[1])
        return result["loss"] if isinstance(result, dict) else result

    model = plain.mlp()
    expected = cases.loop(model, SALES, loss, [plain.momentum(model)], 5)
    plain.assert_close(ranks[0][name]["weights"], expected)
    if name == "click_and_sale":
        whole = click_and_sale(model(paddle.to_tensor(SALES[0])), paddle.to_tensor(SALES[1]))
        for key, value in whole.items():
            assert ranks[0][name]["history"][-1][f"val_{key}"] == pytest.approx(value.item(), 1e-4)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_equals_the_unbroken_one(ranks, name):
    for results in ranks:
        np.testing.assert_equal(*results[f"resumed {name}"])


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_workers_that_train_apart_take_an_optimizer_for_the_table(ranks, mode):
    found, first = ranks[0][mode], plain.weights(Clicks())
    assert all((found["weights"][name] != first[name]).any() for name in first)
    assert found["history"][-1]["val_loss"] < cases.trainer(Clicks()).evaluate((IDS, Y))["loss"]


def test_all_gather_outside_a_step(ranks):
    assert [results["outside"].tolist() for results in ranks] == [[[0], [0], [1]]] * 3


@pytest.mark.parametrize("message", REFUSED)
def test_every_rank_refuses(ranks, message):
    assert all(message in results[message] for results in ranks)


@pytest.mark.parametrize("options", [{"compile": True}, {"strategy": Static()}], ids=str)
def test_a_graph_cannot_gather(options):
    for run in lambda: towers("all_rows", **options), lambda: in_forward(**options):
        with pytest.raises(ConfigError, match="in a static graph"):
            run()


def test_a_compiled_model_has_a_loss_that_gathers():
    def loss(output, label):
        return F.cross_entropy(all_gather(output), all_gather(label))

    found = cases.fit(plain.mlp(), (X[:6], Y[:6]), loss=loss, compile=True)
    plain.assert_close(found["weights"], cases.fit(plain.mlp(), (X[:6], Y[:6]))["weights"])


def test_sample_weights_weigh_a_loss_over_own_rows():
    def loss(output, label, gather):
        return F.cross_entropy(output - gather(output).mean(0), label)

    data = {"x": X[:6], "y": Y[:6], "sample_weight": abs(Z[:6, 0])}
    found, expected = (
        cases.fit(plain.mlp(), data, loss=functools.partial(loss, gather=gather))
        for gather in (all_gather, cases.alone)
    )
    assert_same(found, expected)
