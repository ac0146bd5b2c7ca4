import pytest

from fleettrain.data import MultiSlot, SlotText
from fleettrain.data.clicks.slots import MAX_IDS_PER_SLOT
from fleettrain.errors import ConfigError, DataError
from tests.data.clicks.text_formats import read, save

TYPES = {"words": "uint64", "x": "float32", "label": "uint64"}


def test_what_the_generator_writes(tmp_path):
    path = save(tmp_path / "part", ["3 1926 8 17 1 1"])
    assert read(MultiSlot(path, ["words", "label"])) == [([], [[1926, 8, 17]], 1)]
    reader = MultiSlot(path, ["words", "tag"], label=None)
    assert reader.labelled is False
    assert read(reader) == [([], [[1926, 8, 17], [1]])]


def test_two_usual_names_for_the_label_are_refused(tmp_path):
    path, slots = save(tmp_path / "part", ["1 7 1 0 1 1"]), ["words", "click", "label"]
    with pytest.raises(ConfigError, match="could each be the label"):
        MultiSlot(path, slots)
    assert read(MultiSlot(path, slots, ignore=["label"])) == [([], [[7]], 0)]
    with pytest.raises(ConfigError, match="could each be the label"):
        SlotText(save(tmp_path / "text", ["click:0 label:1 words:7"]), slots=["words"])


def test_float_slots_join_in_order(tmp_path):
    path = save(tmp_path / "part", [f"2 0.5 -1e3 1 {2**64 - 1} 1 .25 1 0.75"])
    types = {"x": "float32", "id": "uint64", "z": "float32", "y": "float32"}
    reader = MultiSlot(path, types, label="y", label_dtype="float32")
    assert read(reader) == [([0.5, -1000, 0.25], [[2**64 - 1]], 0.75)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 7.5 1 0.5 1 1", "slot 'words': '7.5' is not an id"),
        ("1 7 2 0.5 0.5 1 1", "slot 'x': expected 1 value, found 2"),
        ("1 7 1 inf 1 1", "slot 'x': 'inf' is not a finite"),
        ("1 7 1 0.5 0", "slot 'label': expected 1 value, found 0"),
        ("1 7 1 0.5", r"slot 'label' \(3 of 3\): the line ends too early"),
        ("9 7 8", r"slot 'words' \(1 of 3\): the line ends too early"),
        ("-1 7", r"slot 'words' \(1 of 3\): '-1' is not a count"),
        ("1 7 1 0.5 1 1 2 3 4", "'2' follows the last of the 3 slots"),
        (f"{MAX_IDS_PER_SLOT + 1} 7", "slot 'words': 100,001 ids .* limit"),
    ],
)
def test_bad_slots(tmp_path, line, message):
    path = save(tmp_path / "part", ["1 7 1 0.5 1 1", line])
    with pytest.raises(DataError, match=f"part, line 2: {message}"):
        read(MultiSlot(path, TYPES))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": ["a", "b"]}, "label="),
        ({"slots": TYPES, "label": "lable"}, "Did you mean 'label'"),
        ({"slots": TYPES, "ignore": ["word"]}, "Did you mean 'words'"),
        ({"slots": TYPES | {"x": "double"}}, "slot 'x' must be"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        MultiSlot(save(tmp_path / "part", ["1 7 1 0.5 1 1"]), **options)
