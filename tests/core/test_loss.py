"""Any loss gives the value and the update of one big batch, or says why it cannot."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from fleettrain import Trainer
from fleettrain.core.loss import Loss
from fleettrain.errors import ConfigError, DataError
from fleettrain.strategies import Static
from tests import plain
from tests.core import losses
from tests.core.losses import CASES, LABELS, ROWS, X, assert_same, expected, found

T = paddle.to_tensor


@pytest.mark.parametrize("name", CASES)
def test_micro_batches_equal_one_big_batch(name):
    assert_same(found(name, 4, 4), expected(name))


@pytest.mark.parametrize("name", ["ignore_index", "bare", "two heads", "halved sum"])
def test_micro_batches_of_one_row_of_which_some_have_no_padding(name):
    assert_same(found(name, ROWS, 1), expected(name))


@pytest.mark.parametrize("name", ["both", "masked", "summed"])
def test_a_loss_within_training_step(name):
    assert_same(found(name, 4, 4, in_step=True), expected(name))


@pytest.mark.parametrize(
    "name", ["default", "class weights", "bare", "nll layer", "masked", "summed"]
)
def test_a_static_graph(name):
    assert_same(found(name, 2, 7, strategy=Static()), expected(name))


@pytest.mark.parametrize(("name", "in_step"), [("both", False), ("both", True), ("columns", True)])
def test_a_compiled_model(name, in_step):
    assert_same(found(name, 4, 4, in_step, compile=True), expected(name))


def test_paddle_is_left_as_it_was_also_after_an_error():
    before = paddle.mean, dict(vars(paddle.Tensor))
    with pytest.raises(ZeroDivisionError):
        Loss(lambda output, label: 1 / 0, False)(T(X), T(X))
    assert (paddle.mean, dict(vars(paddle.Tensor))) == before


def test_a_penalty_on_the_weights_counts_once():
    def run(**options):
        model = plain.mlp()
        start = model[0].weight.detach() + 1

        def loss(output, label):
            penalty = sum(p.square().sum() for p in model.parameters())
            penalty += ((model[0].weight - start) ** 2).mean() + paddle.norm(model[0].bias + 1)
            return F.cross_entropy(output, label, ignore_index=255) + 0.1 * penalty

        trainer = Trainer(model, plain.momentum(model), loss=loss, **options)
        (entry,) = trainer.fit((X, LABELS["255"]), batch_size=16 // options["accumulate"])
        return [entry["loss"]], losses.flat(model)

    assert_same(run(accumulate=4), run(accumulate=1))


def tokens_and_rows(output, label):
    return losses.masked(output, label) + output.square().mean()


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (losses.dice, "flags"),
        (lambda o, y: F.mse_loss(o, y).sqrt(), "values"),
        (lambda o, y: F.mse_loss(o, y) + o.abs().sum(), "values"),
        (lambda o, y: F.mse_loss(o, y, "sum") / np.float64(y.numpy().max()), "values"),
        (tokens_and_rows, "padded"),
    ],
)
def test_what_cannot_be_split_trains_whole_or_with_a_stated_weight(loss, labels):
    data, ours, theirs = (X, LABELS[labels]), plain.mlp(), plain.mlp()
    Trainer(ours, plain.momentum(ours), loss=loss).fit(data, data, batch_size=7, shuffle=False)
    plain.assert_close(
        plain.weights(ours), plain.loop(theirs, plain.momentum(theirs), data, 7, loss=loss)
    )
    trainer = Trainer(ours, loss=loss, accumulate=2)
    with pytest.raises(ConfigError, match="'weight': count"):
        trainer.fit(data, batch_size=7, shuffle=False)
    assert trainer.state.step == 0
    stated = Trainer(ours, loss=lambda o, y: {"loss": loss(o, y), "weight": len(y)}, accumulate=2)
    assert stated.fit(data, batch_size=7)[0]["step"] == 1


def test_an_evaluation_keeps_means_over_different_things_apart():
    model, label = plain.mlp(), LABELS["padded"]
    whole = tokens_and_rows(model(T(X)), T(label)).item()
    assert Trainer(model, loss=tokens_and_rows).evaluate((X, label), 3)["loss"] == pytest.approx(
        whole
    )


@pytest.mark.parametrize("loss", [None, F.cross_entropy, lambda o, y: losses.each(o, y).mean()])
def test_batches_of_different_lengths_count_by_their_elements(loss):
    def cut(rows):
        x, y = map(np.stack, zip(*rows, strict=True))
        return x[:, : len(rows)], y[:, : len(rows)]

    model, rows = plain.mlp(), plain.Rows(X[:7], LABELS["classes"][:7])
    values = losses.each(model(T(X)), T(LABELS["classes"])).numpy()
    loader = paddle.io.DataLoader(rows, batch_size=5, collate_fn=cut)
    mean = np.r_[values[:5].ravel(), values[5:7, :2].ravel()].mean()
    assert Trainer(model, loss=loss).evaluate(loader, 5)["loss"] == pytest.approx(mean, 1e-5)


def test_a_step_of_nothing_but_padding_changes_nothing():
    model = plain.mlp()
    before = plain.weights(model)
    Trainer(model, plain.momentum(model, weight_decay=0.5)).fit((X[:4], LABELS["padded"][:4]))
    plain.assert_close(plain.weights(model), before, 0)


def test_the_default_loss_finds_classes_on_axis_1():
    maps, label = X.reshape(ROWS, 3, 5, 2), np.stack([LABELS["classes"]] * 2, -1)
    results = Trainer(nn.Identity()).evaluate((maps, label), 4)
    assert results["loss"] == pytest.approx(F.cross_entropy(T(maps), T(label), axis=1).item(), 1e-5)
    assert results["accuracy"] == pytest.approx((maps.argmax(1) == label).mean())


def test_several_labels_reach_the_loss_as_its_signature_asks():
    output, a, b = T([1.0, 1.0]), T([2.0, 2.0]), T([5.0, 5.0])
    for function, label in [
        (lambda o, first, second: (o + first - second).mean(), (a, b)),
        (lambda o, first, second: (o + first - second).mean(), {"second": b, "first": a}),
        (lambda o, *both: (o + both[0] - both[1]).mean(), (a, b)),
        (lambda o, both, scale=1: (o + both[0] - both[1]).mean(), (a, b)),
    ]:
        assert Loss(function, False)(output, label).loss.item() == -2


REPEATS = np.array([3, 0, 1, 2, 1, 0, 4, 1, 1, 2, 0, 1, 3])
UNWEIGHABLE = ("indexed", "focal", "row by row", "scaled first", "or nothing")


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNWEIGHABLE])
def test_a_sample_weight_is_a_row_given_that_many_times(name):
    (function, labels), ours, theirs = CASES[name], plain.mlp(), plain.mlp()
    data = {"input": X, "label": LABELS[labels], "sample_weight": REPEATS.astype("float32")}
    trainer = Trainer(ours, plain.momentum(ours, 0.01), loss=function, accumulate=4)
    evaluated = trainer.evaluate(data, 3)["loss"]
    (entry,) = trainer.fit(data, batch_size=4)
    x, label = (T(field.repeat(REPEATS, 0)) for field in (X, LABELS[labels]))
    loss = losses.reference(name)(theirs(x), label)
    loss.backward()
    plain.momentum(theirs, 0.01).step()
    actual = [evaluated, entry["loss"]], losses.flat(ours)
    assert_same(actual, ([loss.item()] * 2, losses.flat(theirs)))


@pytest.mark.parametrize("case", [*(CASES[name] for name in UNWEIGHABLE), (losses.dice, "flags")])
def test_a_loss_that_cannot_be_weighted_says_how_to(case):
    data = {"input": X, "label": LABELS[case[1]], "sample_weight": REPEATS}
    with pytest.raises((ConfigError, DataError), match="argument named sample_weight"):
        Trainer(plain.mlp(), loss=case[0]).evaluate(data)


@pytest.mark.parametrize("who", ["trainer", "step", "values", "loss", "static"])
def test_rows_are_weighted_once_whoever_does_it(who):
    def weighted(output, label, sample_weight):
        return (losses.each(output, label) * sample_weight).sum() / sample_weight.sum()

    class Net(nn.Linear):
        def training_step(self, batch):
            output, label = self(batch["input"]), batch["label"]
            if who == "values":
                return weighted(output, label, list(batch.values())[2])
            if who == "step":
                return weighted(output, label, batch["sample_weight"])
            return F.cross_entropy(output, label)

    (x, y), weights = plain.classes(12), np.arange(12, dtype="float32")
    model = nn.Linear(6, 3) if who == "loss" else Net(6, 3)
    wanted = weighted(model(T(x)), T(y), T(weights)).item()
    options = {"loss": {"loss": weighted}, "static": {"strategy": Static()}}.get(who, {})
    data = {"input": x, "label": y, "sample_weight": weights}
    (entry,) = Trainer(model, accumulate=3, **options).fit(data, batch_size=4)
    assert entry["loss"] == pytest.approx(wanted, 1e-5)


class Tasks(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = plain.mlp()

    def forward(self, x):
        output = self.net(x)
        return {"click": output[:, :1], "count": output[:, 1:2], "kind": output}


def test_a_dict_of_losses_goes_by_key_and_paddles_losses_take_any_integers():
    x, kind = X[:, 0], LABELS["classes"][:, 0]
    data = {"x": x, "kind": kind.astype("uint8"), "count": kind * 2, "click": kind > 0}
    by_key = {"click": nn.BCEWithLogitsLoss(), "count": F.mse_loss, "kind": nn.CrossEntropyLoss()}
    output = (model := Tasks())(T(x))
    floats = {key: T(data[key][:, None].astype("float32")) for key in ("click", "count")}
    parts = {f"{k}_loss": f(output[k], floats.get(k, T(kind))).item() for k, f in by_key.items()}
    labels = ["kind", "count", "click"]
    results = Trainer(model, loss=by_key, labels=labels).evaluate(data, 4)
    assert results == pytest.approx({"loss": sum(parts.values()), **parts}, 1e-5)
    with pytest.raises(DataError, match=r"'clik' has no output\. Did you mean 'click'"):
        Trainer(model, loss={"clik": F.mse_loss}, labels=labels).evaluate(data)
    with pytest.raises(DataError, match="for the output 'count': auc needs"):
        Trainer(model, loss=by_key, labels=labels, metrics=["auc"]).evaluate(data)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss, r"write CrossEntropyLoss\(\)"),
        ("cross_entropy", "takes a function"),
        (None, r"CrossEntropyLoss\(ignore_index=255, axis=1\)"),
        (nn.CrossEntropyLoss(axis=1), "as ignore_index="),
        (nn.CrossEntropyLoss(ignore_index=255), "needs axis=1"),
    ],
)
def test_the_usual_mistakes_with_masks_name_their_cure(loss, message):
    data = np.ones((2, 1, 4, 4), "float32"), np.full((2, 4, 4), 255, "uint8")
    with pytest.raises((ConfigError, DataError), match=message):
        Trainer(nn.Conv2D(1, 3, 1), loss=loss).evaluate(data)


@pytest.mark.parametrize("shapes", [((1, 4, 4), (4, 4)), ((4, 4), (1, 4, 4)), ((3, 1), (3,))])
def test_a_mask_without_its_channel_never_meets_other_rows(shapes):
    rng = np.random.default_rng(0)
    output, label = (rng.random((3, *shape), "float32") for shape in shapes)
    right = np.mean((output.ravel() - label.ravel()) ** 2)
    for loss in nn.MSELoss(), lambda o, y: (o - y.reshape(o.shape)).square().mean():
        found = Trainer(nn.Identity(), loss=loss).evaluate((output, label))["loss"]
        assert found == pytest.approx(right)
    for loss in lambda o, y: F.mse_loss(o, y), lambda o, y: 1 - (o * y).mean():
        with pytest.raises(DataError, match="other labels than its own"):
            Trainer(nn.Identity(), loss=loss).evaluate((output, label))


@pytest.mark.parametrize("wrong", [255, -1])
def test_binary_cross_entropy_refuses_other_labels_than_0_to_1(wrong):
    trainer = Trainer(nn.Linear(6, 1), loss=nn.BCEWithLogitsLoss())
    with pytest.raises(DataError, match=f"but one is {wrong}"):
        trainer.fit((X[:4, 0], np.array([0, 0, 0, wrong])), batch_size=2, shuffle=False)


def pairwise(output, label):
    score = output[:, 0]
    gains = (label[:, 0].unsqueeze(1) - label[:, 0]).sign()
    return F.softplus(
        gains * (score.detach() - score.unsqueeze(1)) + output[:, :1] * label.T[:1]
    ).mean()


@pytest.mark.parametrize("in_step", [False, True])
def test_a_column_never_meets_a_vector_of_labels_by_mistake(in_step):
    def fit(loss):
        model = losses.Stepping(loss) if in_step else plain.mlp()
        trainer = Trainer(model, loss=None if in_step else loss, progress=False)
        return trainer.fit((X[:, 0], LABELS["values"][:, 0]))

    for loss in [
        lambda o, y: F.mse_loss(o[:, :1], y[:, 0]),
        lambda o, y: (2 * y[:, 1].astype("float32") - o[:, :1]).abs().mean(),
        lambda o, y: (o[:, :1].square() * (y[:, 0] > 0).astype("float32")).mean(),
        *[lambda o, y: F.l1_loss(o[:, 0], y[:, :1])] * (not in_step),
    ]:
        with pytest.raises(DataError, match=r"into \[13, 13\]"):
            fit(loss)
    assert fit(pairwise)[-1]["step"] == 1
