import csv
import json

import numpy as np
import pandas as pd
import pytest

from fleettrain.data import Texts
from fleettrain.data.identity import difference
from fleettrain.data.plan import Plan
from fleettrain.errors import ConfigError, DataError
from tests.models.pretrained import tiny


@pytest.fixture
def words(tmp_path):
    return tiny.word_piece(tmp_path / "tokenizer")


def whole(reader, **plan):
    return next(reader.batches(Plan(len(reader), **plan))).data


def spelt(batch):
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [" ".join(tiny.WORDS[n] for n in ids[mask > 0]) for ids, mask in rows]


def test_every_format_gives_the_same_batch(words, tmp_path):
    rows = [{"text": text, "taste": c} for text, c in zip(tiny.TEXTS, tiny.CLASSES, strict=True)]
    for name, separator in (("rows.csv", ","), ("rows.tsv", "\t")):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([rows[0], *(r.values() for r in rows)])
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    for source in [*tmp_path.glob("rows.*"), pd.DataFrame(rows)]:
        reader = Texts(source, text="text", label="taste", tokenizer=words)
        assert spelt(whole(reader)) == [
            "[CLS] the lemon ##s is a sweet ##est honey . [SEP]",
            "[CLS] [SEP]",
            "[CLS] cafe 你 好 , мир the [MASK] [UNK] [UNK] [UNK] [SEP]",
        ]
        assert [reader.classes[n] for n in whole(reader)["label"]] == tiny.CLASSES
        assert reader.num_classes == 3


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_pairs_are_cut_as_transformers_cuts_them_and_counted(family, tmp_path, capsys):
    folder = tiny.publish(tmp_path / "model", family, "classify")
    table = {"first": tiny.TEXTS, "second": tiny.TEXTS[::-1]}
    reader = Texts(table, ["first", "second"], tokenizer=folder, max_length=12)
    assert np.array_equal(whole(reader)["input_ids"], tiny.expected(f"{family}-pairs"))
    assert whole(reader)["token_type_ids"][1, :3].tolist() == [0, 0, family == "bert"]
    assert reader.num_cut == 2 and "cut 2 of 3 rows to 12 tokens" in capsys.readouterr().err
    long = Texts({"text": ["the " * 99]}, tokenizer=folder)
    assert whole(long)["input_ids"].shape == (1, 40 if family == "bert" else 38)


def test_texts_in_a_language_that_the_tokenizer_lacks_are_reported(words, capsys):
    Texts({"text": ["the lemon"]}, tokenizer=words)
    assert not capsys.readouterr().err
    Texts({"text": ["το λεμόνι"]}, tokenizer=words)
    assert "does not know 50% of the tokens" in capsys.readouterr().err


def test_validation_keeps_the_numbers_of_training(words):
    train = Texts(tiny.tastes(3), label="taste", tokenizer=words)
    val = Texts({"text": ["a"], "taste": ["sweet"]}, label="taste", tokenizer=words)
    val.follow(train.vocabulary())
    assert (whole(val)["label"].tolist(), val.classes) == ([2], train.classes)


def test_the_first_token_of_each_word_has_its_tag(words, tmp_path):
    table = {"text": [["lemons", "", "is"], [], ["a"] * 6], "tags": [[1, 2, 0], [], [3] * 6]}
    reader = Texts(table, label="tags", tokenizer=words, max_length=6)
    labels = whole(reader)["label"]
    assert np.where(labels == -100, 9, labels).tolist() == [
        [9, 1, 9, 0, 9, 9],
        [9, 9, 9, 9, 9, 9],
        [9, 3, 3, 3, 3, 9],
    ]
    found = [np.nan_to_num(row[:, 0], nan=9).tolist() for row in reader.by_word(labels[..., None])]
    assert found == [[1, 9, 0], [], [3, 3, 3, 3, 9, 9]]

    roberta = tiny.publish(tmp_path / "model", "roberta", "tag")
    split = Texts({"text": ["the lemon"]}, tokenizer=roberta, words=True)
    joined = Texts({"text": [" the lemon"]}, tokenizer=roberta)
    assert np.array_equal(whole(split)["input_ids"], whole(joined)["input_ids"])


def test_masking_hides_the_share_anew_in_each_epoch(words):
    table = {"text": ["the lemon is very sour , not sweet a honey"] * 400}
    reader, plain = Texts(table, tokenizer=words, mask=0.15), Texts(table, tokenizer=words)
    batch, ids = whole(reader, training=True), whole(plain)["input_ids"]
    rows, slots = np.nonzero(batch["masked_positions"] >= 0)
    places = batch["masked_positions"][rows, slots]
    assert np.array_equal(batch["label"] != -100, batch["masked_positions"] >= 0)
    assert np.array_equal(batch["label"][rows, slots], ids[rows, places])
    assert len(rows) / 4000 == pytest.approx(0.15, abs=0.01) and set(places) == set(range(1, 11))
    assert (batch["input_ids"][rows, places] == 4).mean() == pytest.approx(0.8, abs=0.05)
    assert (batch["input_ids"] != whole(reader, training=True, epoch=1)["input_ids"]).any()
    batch["input_ids"][rows, places] = ids[rows, places]
    assert np.array_equal(batch["input_ids"], ids)


def test_rows_are_the_same_at_any_world_size_and_after_a_jump(words):
    reader = Texts(tiny.tastes(21), tokenizer=words, mask=0.3)

    def read(world_size, start):
        plans = [
            Plan(5, r, world_size, True, start=start, training=True) for r in range(world_size)
        ]
        steps = zip(*map(reader.batches, plans), strict=True)
        return [row for step in steps for batch in step if batch.rows for row in spelt(batch.data)]

    assert len(read(1, 0)) == 21 and read(3, 10) == read(1, 0)[10:]


def test_the_fingerprint_tells_texts_and_labels_apart(words):
    def of(**changes):
        return Texts(tiny.tastes(3) | changes, label="taste", tokenizer=words).fingerprint()

    assert difference(of(), of(other=[1, 2, 3])) is None
    assert "texts" in difference(of(), of(text=["a", "a", "a"]))
    assert "labels" in difference(of(), of(taste=tiny.CLASSES[::-1]))


def test_quantities_and_weights_are_floats(words):
    table = {"text": ["a", "a"], "stars": [4.5, 1], "weight": [2, 0]}
    reader = Texts(table, label="stars", weight="weight", regression=True, tokenizer=words)
    batch = whole(reader)
    assert (batch["label"].tolist(), batch["sample_weight"].tolist()) == ([[4.5], [1]], [2, 0])
    assert reader.num_classes == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "txt"}, "Did you mean 'text'"),
        ({"label": "gap"}, "row 2, column 'gap': the label is missing"),
        ({"label": "score"}, "regression=True"),
        ({"label": "gap", "regression": True}, "row 2, column 'gap': it is missing"),
        ({"weight": "score"}, "row 1, column 'score': it is .* negative"),
        ({"label": "tags", "words": True}, "row 2, column 'tags': 1 tags are given for 2 words"),
        ({"label": "tags"}, "words=True"),
        ({"label": "gap", "mask": 0.1}, "Leave label= out"),
        ({"mask": 15}, "such as 0.15"),
        ({"max_length": 2}, "3 or more"),
        ({"tokenizer": None}, "tokenizer= takes"),
    ],
)
def test_mistakes_are_named(options, message, words):
    table = {"text": ["a", "a a"], "gap": [1, None], "score": [-0.5, 1], "tags": [["x"], ["x"]]}
    with pytest.raises((ConfigError, DataError), match=message):
        Texts(table, **{"tokenizer": words, **options})
