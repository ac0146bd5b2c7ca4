import gzip

import numpy as np
import pytest

from fleettrain.data import SlotText
from fleettrain.data.clicks import slot_names
from fleettrain.data.clicks.slots import MAX_IDS_PER_SLOT
from fleettrain.data.plan import Plan
from fleettrain.errors import ConfigError, DataError
from tests.data.clicks.text_formats import read, save


def test_the_default_is_the_criteo_layout(tmp_path):
    tokens = ["click:1", *(f"dense_feature:{i / 4}" for i in range(13))]
    tokens += [f"{slot}:{slot * 10}" for slot in range(1, 27)]
    expected = [i / 4 for i in range(13)], [[slot * 10] for slot in range(1, 27)], 1
    assert read(SlotText(save(tmp_path / "part", [" ".join(tokens)]))) == [expected]


def test_ragged_slots_keep_their_order_and_bits(tmp_path):
    lines = [f"b:{2**64 - 1} a:5 time:12:30 b:{2**63} label:1", "label:0"]
    reader = SlotText(save(tmp_path / "part", lines), ["a", "b"])
    dense, (ids, lengths), label = next(reader.batches(Plan(2))).data
    assert dense.shape == (2, 0) and dense.dtype == np.float32
    assert ids.tolist() == [5, -1, -(2**63)] and ids.dtype == lengths.dtype == np.int64
    assert lengths.tolist() == [[1, 2], [0, 0]]
    assert label.tolist() == [1, 0] and label.dtype == np.int64


def test_the_label_is_never_a_feature(tmp_path):
    path = save(tmp_path / "part", ["1:1 8:3 9:2"])
    assert read(SlotText(path, range(1, 4), dialect="value:name")) == [([], [[9], [8]], 1)]


def test_float_labels_and_no_labels(tmp_path):
    path = save(tmp_path / "part", ["click:0.5 a:1"])
    assert read(SlotText(path, ["a"], label_dtype="float32")) == [([], [[1]], 0.5)]
    reader = SlotText(path, ["a"], label=None)
    assert reader.labelled is False
    assert read(reader) == [([], [[1]])]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("click:1 a:x7", "slot 'a': 'x7' is not an id"),
        ("click:1 a:-7", "slot 'a': '-7' is not an id"),
        ("click:1 a:", "slot 'a': '' is not an id"),
        (f"click:1 a:{2**64}", f"slot 'a': '{2**64}' is not an id"),
        ("click:1 x:nan x:1", "slot 'x': 'nan' is not a finite"),
        ("click:1 x:1", "slot 'x': expected 2 values, found 1"),
        ("click:1 x:1 x:2 x:3", "slot 'x': expected 2 values, found 3"),
        ("a:1", "slot 'click': expected 1 value, found 0"),
        ("click:1 click:0", "slot 'click': expected 1 value, found 2"),
        ("click:0.5", "slot 'click': '0.5' is not a whole number .*label_dtype"),
        ("click:1 a 1", "'a' is not a name:value token"),
        pytest.param("a:1 " * (MAX_IDS_PER_SLOT + 1), "slot 'a': 100,001 ids .* limit", id="limit"),
    ],
)
def test_bad_slots(tmp_path, line, message):
    path = save(tmp_path / "part", ["click:0 a:1", line])
    with pytest.raises(DataError, match=f"part, line 2: {message}"):
        read(SlotText(path, ["a"], dense={"x": 2}))


def test_another_layout_or_label_is_refused(tmp_path):
    path = save(tmp_path / "part", ["click:0 user:1 history:2"])
    with pytest.raises(DataError, match=r"none of the slots .* click, history, user"):
        SlotText(path)
    with pytest.raises(DataError, match=r"slot 'y': .* Set label="):
        read(SlotText(path, ["user"], label="y"))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("slots", "dense", "message"),
    [
        ("user histroy", "", "'histroy'. Did you mean 'history'"),
        ("user History", "", "'History'. Did you mean 'history'"),
        ("user istory", "", "'istory'. Did you mean 'history'"),
        ("user", "prcie", "'prcie'. Did you mean 'price'"),
        ("user histor", "prices", r"'histor' \(nor 'prices'\). Did you mean 'history'"),
    ],
)
def test_a_misspelt_slot_is_an_error(tmp_path, slots, dense, message, training):
    path = save(tmp_path / "part", ["click:0 user:1 history:2 price:0.5 note:histroy:3"])
    with pytest.raises(DataError, match=f"part: no row has slot {message}"):
        read(SlotText(path, slots, dense=dense), training=training)


@pytest.mark.parametrize("dialect", ["name:value", "value:name"])
@pytest.mark.parametrize("line", ["{rare} {y}", "\ufeff{rare} {y}", "{y}\t{rare}\r", "{y} {rare}"])
def test_a_slot_in_one_row_of_the_last_file_is_found(tmp_path, dialect, line):
    token = ("{0}:{1}" if dialect == "name:value" else "{1}:{0}").format
    save(tmp_path / "a", [f"{token('y', 0)} {token('coupons', 1)} {token('user', 1)}"] * 200)
    last = line.format(rare=token("coupon", 7), y=token("y", 1))
    (tmp_path / "b").write_bytes(gzip.compress(last.encode()))
    for training in (True, False):
        reader = SlotText(tmp_path, ["user", "coupon"], label="y", dialect=dialect)
        assert read(reader, training=training)[200:] == [([], [[], [7]], 1)]


def test_a_rare_slot_is_suggested_and_a_long_search_is_announced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(slot_names, "_QUIET_BLOCKS", 1)
    save(tmp_path / "a", ["click:0 user:1"] * 200)
    save(tmp_path / "b", ["click:1 coupon:7"])
    with pytest.raises(DataError, match=r"a and 1 more: .* 'cupon'. Did you mean 'coupon'"):
        read(SlotText(tmp_path, ["user", "cupon"]), training=True)
    assert "searching the data for slot 'cupon'" in capsys.readouterr().err


def test_only_training_needs_a_slot_that_resembles_no_other(tmp_path):
    path = save(tmp_path / "part", ["click:1 user:1 feature_13:2"])
    slots, rows = ["user", "coupon", "feature_12"], [([], [[1], [], []], 1)]
    assert read(SlotText(path, slots)) == rows
    with pytest.raises(DataError, match=r"no row has slot 'coupon' .* optional="):
        read(SlotText(path, slots), training=True)
    assert read(SlotText(path, slots, optional=slots[1:]), training=True) == rows


def test_validation_may_lack_any_slot_of_the_training_data(tmp_path):
    slots = ["user", "coupon"]
    training = SlotText(save(tmp_path / "train", ["click:1 user:1 coupon:2"]), slots)
    validation = SlotText(save(tmp_path / "val", ["click:1 user:1 coupons:2"]), slots)
    validation.follow(training.vocabulary())
    assert read(validation) == [([], [[1], []], 1)]


def test_a_range_may_have_gaps_but_not_wrong_ends(tmp_path):
    path = save(tmp_path / "part", ["click:1 1:7 4:8"])
    assert read(SlotText(path, range(1, 5)), training=True) == [([], [[7], [], [], [8]], 1)]
    for slots, missing in ((range(5), 0), (range(1, 6), 5), ([1, 3, 4], 3)):
        with pytest.raises(DataError, match=f"no row has slot '{missing}'"):
            read(SlotText(path, slots), training=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": "value-name"}, "Did you mean 'value:name'"),
        ({"dialect": "value:name"}, "needs slots="),
        ({"slots": ["a", "a"]}, "named twice"),
        ({"slots": ["a:b"]}, "colon"),
        ({"slots": ["a"], "optional": ["aa"]}, "Did you mean 'a'"),
        ({"slots": []}, "at least one slot"),
        ({"dense": {"x": 0}}, "positive width"),
        ({"label_dtype": "float"}, "Did you mean 'float32'"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        SlotText(save(tmp_path / "part", ["click:0 a:1"]), **options)


def test_later_data_must_keep_each_slot_in_its_place(tmp_path):
    path = save(tmp_path / "part", ["click:1 user:1 item:2 shop:3"])
    trained = SlotText(path, ["user", "item"]).vocabulary()
    SlotText(path, ["user", "shop"]).follow(trained)
    with pytest.raises(DataError, match=r"'item' is number 0 .* order \['user', 'item'\]"):
        SlotText(path, ["item", "user"]).follow(trained)
