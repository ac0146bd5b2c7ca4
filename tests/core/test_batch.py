"""Which field of a batch is what, as the model and the loss see it."""

import json
from collections import namedtuple
from itertools import permutations
from types import MethodType

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from fleettrain import Trainer
from fleettrain.core.batch.fields import Fields
from fleettrain.errors import ConfigError, DataError
from fleettrain.strategies import Static
from tests import plain

X, Y = plain.classes()
MASK = (X > 0).astype("float32")
T = paddle.to_tensor


def taking(forward):
    model = nn.Layer()
    model.forward = MethodType(forward, model)
    return model


def batch_of(keys):
    """Text for `path`, a number of fields for a tuple, and else one array for each key."""
    if isinstance(keys, int):
        return (X,) * keys
    if isinstance(keys, type):
        return keys(*[X] * len(keys._fields))
    return {key: ["a.jpg"] if key == "path" else X for key in keys.split()}


def roles_of(forward, keys, labels=None):
    return Fields(taking(forward), labels).labelled(batch_of(keys), training=True)


def named(names):
    return namedtuple("Row", names)


@pytest.mark.parametrize(
    ("forward", "keys", "labels", "expected"),
    [
        (lambda _, user, item: 0, "user user_id item id path label", None, "user item | label"),
        (lambda _, x, user=None, ids=None: 0, "x user_id id y", None, "x | y"),
        (lambda _, x, mask=None, x2=None: 0, "x task x1 y", None, "x | y"),
        (lambda _, x, mask=None: 0, "x mask target", None, "mask x | target"),
        (lambda _, x, *, mask: 0, "x mask labels", None, "mask x | labels"),
        (lambda _, x, **more: 0, "x hour sample_weight y", None, "hour x | y"),
        (lambda _, *inputs: 0, "image label", None, "image | label"),
        (lambda _, x: 0, "image path sample_weight label", None, "image | label"),
        (lambda _, batch: 0, "a b label", None, "a b | label"),
        (lambda _, x, y: 0, "x y label", None, "x y | label"),
        (lambda _, source, target: 0, "source target", None, "source target | target"),
        (lambda _, x, label: 0, "x label id", None, "label x | label"),
        (lambda _, x, labels=None: 0, "x labels id", None, "x | labels"),
        (lambda _, x: 0, "x click label", "click", "x | click"),
        (lambda _, x: 0, "x buy click", ["click", "buy"], "x | click buy"),
        (lambda _, x, labels=None: 0, "x labels", 0, "labels x | "),
    ],
)
def test_a_dict_goes_by_name_in_any_order(forward, keys, labels, expected):
    inputs, labelled = (part.split() for part in expected.split("|"))
    for order in list(permutations(keys.split()))[::5]:
        roles = roles_of(forward, " ".join(order), labels)
        assert (set(roles.inputs), roles.labels) == (set(inputs), labelled)


@pytest.mark.parametrize(
    ("forward", "keys", "labels", "inputs"),
    [
        (lambda _, x: 0, 3, None, [0]),
        (lambda _, x, mask=None: 0, 2, None, [0]),
        (lambda _, x, mask=None: 0, 4, None, [0, 1]),
        (lambda _, x, mask=None: 0, 3, 2, [0]),
        (lambda _, x, training=False: 0, 3, None, [0]),
        (lambda _, *inputs: 0, 3, None, [0, 1]),
        (lambda _, a, b: 0, 2, 0, [0, 1]),
        (lambda _, a, b: 0, named("left right click"), None, [0, 1]),
        (lambda _, a, b: 0, named("label b a"), None, ["b", "a"]),
        (lambda _, x: 0, named("x id label"), None, ["x"]),
        (lambda _, x: 0, named("click x"), "click", ["x"]),
    ],
)
def test_a_tuple_goes_by_place(forward, keys, labels, inputs):
    assert roles_of(forward, keys, labels).inputs == inputs


@pytest.mark.parametrize(
    ("forward", "keys", "labels", "message"),
    [
        (lambda _, x: 0, "x click", None, "labels='click'"),
        (lambda _, x: 0, "x click", "clik", "Did you mean 'click'"),
        (lambda _, x: 0, "x label target", None, "could be 'label' or 'target'"),
        (lambda _, x, y: 0, "x y click", None, "could be 'y' or 'click'"),
        (lambda _, user, item: 0, "users item y", None, "Did you mean 'user'"),
        (lambda _, user, item: 0, "id item y", None, "needs 'user'"),
        (lambda _, left, right: 0, "a b y", None, "goes by name"),
        (lambda _, *inputs: 0, "a b y", None, "goes by name"),
        (lambda _, x, mask=None: 0, "x maks y", None, "Did you mean 'mask'"),
        (lambda _, x, mask=None, **more: 0, "x attention_mask y", None, "Did you mean 'mask'"),
        (lambda _, x, attention_mask=None: 0, "x attn_mask y", None, "mean 'attention_mask'"),
        (lambda _, batch: batch.get("mask"), "x masks y", None, "Did you mean 'mask'"),
        (lambda _, x: 0, "x sample_weights y", None, "Did you mean 'sample_weight'"),
        (lambda _, x: 0, "x y", 1, "Give the label's key"),
        (lambda _, x: 0, 2, "click", "labels=1"),
        (lambda _, x: 0, 3, 1, "cannot take 2 inputs"),
        (lambda _, x, label: 0, 2, None, r"\(x, y, y\)"),
        (lambda _, x, *, mask: 0, 3, None, "only by name"),
        (lambda _, x, mask=None: 0, named("x id label"), None, "by their names"),
        (lambda _, x: 0, 2, -1, "labels= takes"),
        (lambda _, x: 0, 2, True, "labels= takes"),
    ],
)
def test_what_is_in_doubt_is_refused(forward, keys, labels, message):
    with pytest.raises((DataError, ConfigError), match=message):
        roles_of(forward, keys, labels)


def test_the_summary_lists_every_field():
    fields = Fields(taking(lambda _, x: 0), None)
    line = fields.describe(batch_of("id x sample_weight y"))
    assert line == "inputs x; labels y; weight sample_weight; unused id"
    assert fields.describe(batch_of(3)) == "inputs field 0; labels field 1, field 2"
    assert fields.describe(batch_of(2)) == ""


class Masked(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = plain.mlp()

    def forward(self, x, mask=None):
        return self.net(x if mask is None else x * mask)


@pytest.mark.parametrize("how", ["eager", "compile", "to_static", "static"])
def test_training_by_name_equals_the_plain_loop(how):
    ours, theirs = Masked(), Masked()
    expected = plain.loop(theirs, plain.momentum(theirs), (X, MASK, Y), 10)
    ours = paddle.jit.to_static(ours) if how == "to_static" else ours
    options = {"compile": how == "compile", "strategy": Static() if how == "static" else None}
    trainer = Trainer(ours, plain.momentum(ours), labels="click", progress=False, **options)
    data = {"click": Y, "mask": MASK, "path": [f"{n}.jpg" for n in range(len(X))], "x": X, "id": Y}
    trainer.fit(data, batch_size=10, shuffle=False)
    plain.assert_close(plain.weights(ours), expected)
    np.testing.assert_allclose(trainer.predict(data), theirs(T(X), T(MASK)), atol=1e-5)


def test_a_forward_that_reads_a_dict_gets_one_even_for_one_input():
    model = taking(lambda _, x: x["x"] * 2)
    np.testing.assert_array_equal(Trainer(model).predict({"x": X, "label": Y}), X * 2)
    np.testing.assert_array_equal(Trainer(model).predict({"all": {"x": X}, "label": Y}), X * 2)
    with pytest.raises(DataError, match="call its key 'input'"):
        Trainer(plain.mlp()).predict({"x": X, "id": Y, "label": Y})


def test_several_labels_and_none_reach_the_loss():
    def loss(output, first, second):
        return F.cross_entropy(output, first) + second.mean()

    model = plain.mlp()
    expected = float(loss(model(T(X)), T(Y), T(MASK)))
    by_key = Trainer(model, loss=loss, labels=["b", "a"]).evaluate({"a": MASK, "b": Y, "x": X})
    assert by_key["loss"] == pytest.approx(expected, abs=1e-5)
    assert Trainer(model, loss=loss).evaluate((X, Y, MASK)) == by_key
    alone = Trainer(model, loss=lambda output: output.mean(), labels=0).evaluate((X,))
    assert alone["loss"] == pytest.approx(float(model(T(X)).mean()), abs=1e-5)


def test_sample_weight_equals_repeated_rows():
    trainer, times = Trainer(plain.mlp()), np.arange(len(X)) % 3
    weighted = trainer.evaluate({"x": X, "sample_weight": times, "y": Y})
    assert weighted == pytest.approx(trainer.evaluate((X.repeat(times, 0), Y.repeat(times))))


def test_predict_asks_where_a_label_could_be_an_optional_input():
    model = Masked()
    with pytest.raises(DataError, match=r"labels=1 .* labels=0"):
        Trainer(model).predict((X, MASK))
    close = {"atol": 1e-5}
    masked = Trainer(model, labels=0).predict((X, MASK))
    np.testing.assert_allclose(masked, model(T(X), T(MASK)), **close)
    np.testing.assert_allclose(Trainer(model, labels=1).predict((X, Y)), model(T(X)), **close)
    np.testing.assert_allclose(Trainer(model).predict((X, MASK, Y)), masked)


@pytest.mark.parametrize(("trained", "other"), [((X, MASK, Y), (X, Y)), ((X, Y), (X, MASK))])
def test_a_new_process_predicts_as_the_training_one(tmp_path, trained, other):
    first, second = Trainer(Masked(), progress=False), Trainer(Masked())
    first.fit(trained, (X, Y))
    first.save(tmp_path)
    second.load(tmp_path)
    expected = first.model(*map(T, trained[:-1]))
    for trainer in first, second:
        for data in trained, trained[:-1]:
            np.testing.assert_allclose(trainer.predict(data), expected, atol=1e-5)
        with pytest.raises(DataError, match="not shaped as it was in training"):
            trainer.predict(other)


def test_a_record_names_the_label_but_does_not_overrule_the_script():
    def loaded(labels):
        fields = Fields(Masked(), labels)
        fields.load_state_dict(json.loads(json.dumps(first.state_dict())))
        return fields

    first, batch = Fields(Masked(), "click"), batch_of("x click label")
    first.labelled(batch, training=True)
    assert loaded(None).labelled(batch, training=False).labels == ["click"]
    assert loaded(None).labelled(batch_of("x click"), training=True).labels == ["click"]
    assert loaded("label").labelled(batch, training=False).labels == ["label"]
    with pytest.raises(DataError, match=r"trained with labels=\['click'\]"):
        loaded(None).labelled(batch, training=True)


def test_an_optional_input_called_y_is_not_dropped_as_the_label():
    fields = Fields(taking(lambda _, x, y=None: 0), None)
    with pytest.raises(DataError, match="'y' could be the label, or an input"):
        fields.to_predict(batch_of("x y"), None)
    fields.labelled(batch_of("x y label"), training=True)
    assert fields.to_predict(batch_of("x y"), None).inputs == ["x", "y"]


def stepping(call):
    class Stepped(Masked):
        def training_step(self, batch):
            return call(self, batch).square().mean()

    return Trainer(Stepped(), progress=False)


@pytest.mark.parametrize(
    ("call", "data", "inputs"),
    [
        (lambda m, b: m(b[0]), (X, Y, MASK), (X,)),
        (lambda m, b: m(b[0] + 1), (X, Y, MASK), (X,)),
        (lambda m, b: m(b[1]), (Y, X), (X,)),
        (lambda m, b: m.forward(b[0], mask=b[1]), (X, MASK), (X, MASK)),
        (lambda m, b: m(b.pop("a"), b["b"]), {"b": MASK, "w": Y, "a": X}, (X, MASK)),
        (lambda m, b: m(b["x"]) * b["masks"].mean(), {"x": X, "masks": MASK}, (X,)),
    ],
)
def test_predict_gives_forward_what_a_training_step_gave_it(call, data, inputs):
    trainer = stepping(call)
    trainer.fit(data)
    np.testing.assert_allclose(trainer.predict(data), trainer.model(*map(T, inputs)), atol=1e-5)


def test_a_compiled_step_shows_its_inputs_too():
    class Stepped(Masked):
        def training_step(self, batch):
            return self(batch[0]).square().mean()

    trainer = Trainer(Stepped(), compile=True, progress=False)
    trainer.fit((X, MASK, Y))
    np.testing.assert_allclose(trainer.predict((X, MASK, Y)), trainer.model(T(X)), atol=1e-5)


def test_a_training_step_trains_on_fields_whose_roles_cannot_be_told(tmp_path):
    trainer, data = stepping(lambda m, b: m(b["a"]) - m(b["b"])), {"a": X, "b": MASK}
    before = plain.weights(trainer.model)
    trainer.fit(data)
    assert any((plain.weights(trainer.model)[name] != before[name]).any() for name in before)
    with pytest.raises(DataError, match="needs 'x'"):
        trainer.predict(data)
    with pytest.raises(ConfigError, match="needs 'x'"):
        trainer.export(tmp_path / "m")


def test_a_compiled_model_follows_the_fields_of_each_call():
    class Whole(Masked):
        def forward(self, batch):
            return self.net(batch["x"] * batch["mask"] if "mask" in batch else batch["x"])

    bare, masked = {"x": X}, {"x": X, "mask": MASK}
    for model, tuples in (Masked(), [(X,), (X, MASK)]), (Whole(), []):
        trainer = Trainer(model, compile=True, labels=0)
        for data in masked, bare, *tuples, masked:
            expected = model.net(T(X * MASK if len(data) == 2 else X))
            np.testing.assert_allclose(trainer.predict(data, 64), expected, atol=1e-5)
