import gc
import random
import re
import subprocess
import sys
import threading
import tracemalloc
import unicodedata
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.data import Tabular, to_inputs
from fleettrain.data.plan import Plan
from fleettrain.data.tables import text_files, typed_files
from fleettrain.errors import ConfigError, DataError
from fleettrain.models import DeepFM

ROLES = {"numeric": ["price"], "categorical": ["user", "item"], "lists": ["tags"]}


def clicks(rows, seed=0):
    rng = np.random.default_rng(seed)
    item, price = rng.integers(0, 20, rows), rng.lognormal(8, 3, rows).round(2)
    return pd.DataFrame(
        {
            "row": np.arange(rows),
            "click": (np.log(price) - 8 + 4 * (item % 2) - 2 > rng.normal(size=rows)).astype(int),
            "price": price,
            "user": [f'u"{n}\n,' for n in rng.integers(0, 50, rows)],
            "item": item,
            "tags": [[f"t{n}" for n in rng.integers(0, 9, rng.integers(4))] for _ in range(rows)],
        }
    )


def save(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=70)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.assign(tags=frame.tags.map("|".join)).to_csv(path, index=False)
    return path


def rows_of(data):
    """Each row of a batch as plain values."""
    ids, lengths = data["ids"]
    slots = iter(np.split(ids, lengths.cumsum()[:-1]))
    return [(d.tolist(), [next(slots).tolist() for _ in lengths[0]]) for d in data["dense"]]


def passes(reader, size, world=1, **plan):
    ranks = [list(reader.batches(Plan(size, rank, world, **plan))) for rank in range(world)]
    return [
        [
            (int(row), int(label), inputs)
            for data, rows in shares
            if rows
            for row, label, inputs in zip(data["row"], data["label"], rows_of(data), strict=True)
        ]
        for shares in zip(*ranks, strict=True)
    ]


def ids(values, name="x"):
    reader = Tabular({name: values}, categorical=name)
    return next(reader.batches(Plan(10**6))).data["ids"][:, 0].tolist()


def specified_id(column, text):
    """The hash as docs/tabular.md words it."""

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def hashed(seed, text):
        text = unicodedata.normalize("NFC", text).strip("".join(map(chr, range(33))))
        whole = re.fullmatch(r"(-?(?:0|[1-9][0-9]*))(\.0+)?", text)
        if whole and abs(n := int(whole[1])) < 2**64:
            return mix((mix(seed) if n < 0 else seed) + abs(n)) >> 1
        data = (text.lower() if text in ("True", "TRUE", "False", "FALSE") else text).encode()
        state = mix(seed + (len(data) + 1) * 0x9E3779B97F4A7C15)
        for at in range(0, len(data), 8):
            state = mix(state ^ int.from_bytes(data[at : at + 8], "little"))
        return state >> 1

    return hashed(hashed(0, column), text)


def test_ids_follow_the_specification():
    rng = random.Random(0)
    letters = ["0123456789", "0000019.-", "0123456789abcdef", "01a. \0é\u0301/:"]
    texts = ["".join(rng.choices(rng.choice(letters), k=rng.randrange(23))) for _ in range(5000)]
    texts += [str(2**64 - 1), str(2**64), "-0.0", "TRUE", "False", "True\0x", "tRUE", "7"]
    assert ids(texts, "név") == [specified_id("név", text) for text in texts]
    assert ids(texts[:1] + ["e\u0301"] * 2)[1:] == [specified_id("x", "é")] * 2


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([7, "7", 7.0, " 7.00", None, float("nan")], ["7"] * 4 + ["", ""]),
        (np.array([7, -1], np.int8), ["7", "-1"]),
        (np.array([-(2**63)]), [str(-(2**63))]),
        (np.array([2**64 - 1], np.uint64), [str(2**64 - 1)]),
        ([2**63 + 1, None], [str(2**63 + 1), ""]),
        (np.array([7, 0.1, np.nan, 1e7], np.float32), ["7", "0.1", "", "10000000"]),
        (pd.Series([2**60 + 1, None], dtype="Int64"), [str(2**60 + 1), ""]),
        (pd.Series(["a", None, "a", "b"], dtype="category"), ["a", "", "a", "b"]),
        (pa.array(["no", "a", None, "7"]).slice(1), ["a", "", "7"]),
        ([True, False], ["True", "false"]),
        ([b"ab"], ["ab"]),
        ([date(2024, 5, 1)], ["2024-05-01"]),
        ([None], [""]),
    ],
)
def test_a_value_has_one_id_however_it_is_stored(values, texts):
    assert ids(values) == [specified_id("x", text) for text in texts]


def test_lookalikes_stay_distinct():
    texts = ["7", "007", "+7", "-7", "1e5", "100000", "-1", "", "0", "NA"]
    texts += [str(n) for n in (2**63, 2**63 + 1, 2**63 + 7, 2**64 - 1, 2**64 + 7)]
    assert len({*ids(texts), *ids(texts, "y")}) == 2 * len(texts)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".jsonl", ".parquet", None])
def test_one_order_at_any_world_size_and_from_any_start(tmp_path, suffix):
    frame, rng = clicks(230), random.Random(suffix)
    source = frame
    if suffix:
        save(frame[:150], tmp_path / f"a{suffix}")
        source = save(frame[150:][frame.columns[::-1]], tmp_path / f"b{suffix}").parent
    whole = Tabular(source, "click", keep="row", **ROLES)
    inputs = rows_of(to_inputs(frame.to_dict("records"), whole.vocabulary()["inputs"]))
    expected = list(zip(frame.row, frame.click, inputs, strict=True))
    assert passes(whole, 999) == [expected]
    in_memory = Tabular(frame, "click", keep="row", **ROLES)
    assert passes(whole, 64, shuffle=True) == passes(in_memory, 64, shuffle=True)
    reader = Tabular(source, "click", keep="row", buffer_bytes=4000, **ROLES)
    [order] = passes(reader, 999, shuffle=True)
    assert order != expected and sorted(order) == expected
    assert order != passes(reader, 999, shuffle=True, epoch=1)[0]
    for size, world in [(2, 3), (7, 2), (150, 2), (10, 1)]:
        start = rng.randrange(200)
        found = passes(reader, size, world, shuffle=True, start=start)
        assert found == [order[at : at + size] for at in range(start, 230, size)]


def test_a_sorted_file_comes_out_mixed(tmp_path):
    reader = Tabular(save(clicks(2000), tmp_path / "a.csv"), "click", keep="row", **ROLES)
    small = Tabular(tmp_path, "click", keep="row", buffer_bytes=8000, **ROLES)
    first = next(small.batches(Plan(100, shuffle=True))).data["row"].astype(int)
    assert reader.count() == 2000 and 700 < first.mean() < 1300


def test_a_rank_parses_only_its_rows_that_are_left(tmp_path, monkeypatch):
    reader = Tabular(save(clicks(1000), tmp_path / "a.csv"), "click", **ROLES)
    parsed, parse = [], text_files.Delimited.parse
    spy = lambda self, *args: parsed.extend(args[-1]) or parse(self, *args)  # noqa: E731
    monkeypatch.setattr(text_files.Delimited, "parse", spy)
    list(reader.batches(Plan(20, 1, 4, shuffle=True, start=600)))
    assert len(parsed) == len(set(parsed)) == 100


def test_parquet_decodes_only_the_columns_and_row_groups_needed(tmp_path, monkeypatch):
    reader = Tabular(save(clicks(700), tmp_path / "a.parquet"), "click", categorical="item")
    asked, read = [], typed_files.pq.ParquetFile.iter_batches
    spy = lambda self, *args, **more: asked.append(args[1:]) or read(self, *args, **more)  # noqa: E731
    monkeypatch.setattr(typed_files.pq.ParquetFile, "iter_batches", spy)
    list(reader.batches(Plan(10, start=640)))
    assert asked == [([9], ["item", "click"])]


def test_batches_that_are_kept_are_not_overwritten():
    reader = Tabular({"x": np.arange(3000)}, categorical="x", buffer_bytes=8000)
    kept = [batch.data["ids"] for n, batch in enumerate(reader.batches(Plan(10))) if n % 50 == 0]
    assert np.concatenate(kept).ravel().tolist() == ids([n for n in range(3000) if n % 500 < 10])


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    def peak(rows):
        table = pa.table({"x": np.arange(rows) + 10**9})
        (pyarrow.csv.write_csv if name == "a.csv" else pq.write_table)(table, tmp_path / name)
        del table
        reader, arrow = Tabular(tmp_path / name, categorical="x", buffer_bytes=1 << 19), 0
        tracemalloc.start()
        gc.disable()  # it runs rarely in training, so no window may wait for it
        try:
            for _ in reader.batches(Plan(4096, shuffle=True)):
                arrow = max(arrow, pa.total_allocated_bytes())
            return tracemalloc.get_traced_memory()[1] + arrow
        finally:
            gc.enable()
            tracemalloc.stop()

    peak(9)  # compiles
    assert peak(900_000) < peak(300_000) + 2_500_000  # the further ids alone take 4.8 MB


def test_closing_ends_the_thread(tmp_path):
    reader = Tabular(save(clicks(700), tmp_path / "a.parquet"), buffer_bytes=999, **ROLES)
    batches = reader.batches(Plan(10, shuffle=True))
    next(batches)
    batches.close()
    assert not [t for t in threading.enumerate() if t.name.startswith("fleettrain-prefetch")]


def test_labels_weights_missing_values_and_kept_columns(tmp_path):
    path = tmp_path / "a"
    path.write_text("007;1;2,5;0,5;-9;a b;b;yes\n18446744073709551615;0;0;2;n/a;;;no\n")
    options = {"columns": ["id", "click", "paid", "w", "x", "seen", "item", "word"], "decimal": ","}
    options |= {"numeric": "x", "categorical": "item", "lists": "seen", "list_separator": " "}
    reader = Tabular(
        path, ["click", "paid"], weight="w", keep="id", share_ids={"seen": "item"}, **options
    )
    data = next(reader.batches(Plan(9))).data
    assert list(data) == ["dense", "ids", "label", "sample_weight", "id"]
    np.testing.assert_allclose(data["dense"], [[-np.log(10)], [0]], rtol=1e-6)
    assert data["ids"].lengths.tolist() == [[1, 2], [1, 0]]
    assert data["ids"].ids.tolist() == ids(["b", "a", "b", None], "item")
    assert {k: (v.dtype.name, v.tolist()) for k, v in data["label"].items()} == {
        "click": ("int64", [1, 0]),
        "paid": ("float32", [2.5, 0]),
    }
    assert data["sample_weight"].tolist() == [0.5, 2]
    assert data["id"].tolist() == ["007", str(2**64 - 1)]
    data = next(
        Tabular(path, "word", classes=["no", "yes"], scale=None, **options).batches(Plan(9))
    ).data
    assert (data["label"].tolist(), data["dense"].tolist()) == ([1, 0], [[-9], [0]])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("price", "cheap", "'cheap' is not a number"),
        ("price", "2,5", 'decimal=","'),
        ("price", float("inf"), "not a finite"),
        ("click", None, "missing label"),
        ("click", "yes", "classes="),
        ("item", 2.0**60, "lost digits"),
        ("tags", ["t"] * 100_001, "limit of 100,000"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_value_names_its_file_row_and_column(tmp_path, column, value, message):
    rows = clicks(400).astype({"item": float}).to_dict("records")
    rows[321][column] = value
    frame, sources = pd.DataFrame(rows), {"the list, row 322": rows}
    if column != "item":
        sources[r"a.csv, row 322 \(line 644\)"] = save(frame, tmp_path / "a.csv")
    if not isinstance(value, str):
        sources["a.parquet, row 322"] = save(frame, tmp_path / "a.parquet")
    for where, source in sources.items():
        with pytest.raises(DataError, match=f"{where}, column '{column}': .*{message}"):
            for rank in range(2):
                list(Tabular(source, "click", **ROLES).batches(Plan(8, rank, 2, shuffle=True)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name the model's inputs"),
        ({"categorical": "usr"}, "Did you mean 'user'"),
        ({"categorical": {"user"}}, "needs a list"),
        ({"categorical": "user", "lists": "user"}, "named twice"),
        ({"categorical": "click"}, "is the label"),
        ({"categorical": "user", "keep": "ids"}, "uses that key"),
        ({"categorical": "when"}, "is a time"),
        ({"categorical": "tags"}, "not a single value"),
        ({"lists": "user"}, "list_separator=','"),
        ({"lists": "tags", "share_ids": {"tags": "item"}}, "no slot"),
    ],
)
def test_options_that_would_misread_are_refused(options, message):
    frame = clicks(9).assign(when=datetime(2024, 5, 1, 9))
    with pytest.raises((ConfigError, DataError), match=message):
        list(Tabular(frame, "click", **options).batches(Plan(9)))


def test_a_label_column_can_be_kept_under_its_own_name():
    reader = Tabular({"label": [1, 0], "x": [5, 6]}, "label", numeric="x", keep="label")
    assert reader.keep == ["label"]
    assert next(reader.batches(Plan(9))).data["label"].tolist() == [1, 0]


def test_totals_and_changed_files_are_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("user,click,x\na,1,2\nb,1,2\nTotal,2,4\n")
    with pytest.raises(DataError, match=r"row 3 .*totals"):
        Tabular(path, "click", numeric="x").count()
    path.write_text("click,x\n1,2\n0,3\n")
    (reader := Tabular(path, "click", numeric="x")).count()
    path.write_text("click,x\n1,2\n")
    with pytest.raises(DataError, match="has changed"):
        list(reader.batches(Plan(9)))


def test_later_data_must_keep_the_places():
    frame = clicks(9)
    trained = Tabular(frame, **ROLES).vocabulary()
    grown = Tabular(frame, **{**ROLES, "lists": ["tags", "row"]})
    grown.follow_in_training(trained)
    with pytest.raises(DataError, match=r"lists=\['tags'\]"):
        grown.follow(trained)
    for change, message in [
        ({"categorical": ["item", "user"]}, r"categorical=\['user', 'item'\]"),
        ({"categorical": ["user", "item", "row"]}, "end of lists="),
        ({"numeric": ["row"]}, r"numeric=\['price'\]"),
        ({"scale": None}, "scale='log'"),
        ({"share_ids": {"tags": "item"}}, "share_ids={}"),
    ]:
        with pytest.raises(DataError, match=message):
            Tabular(frame, **{**ROLES, **change}).follow_in_training(trained)


def test_the_fingerprint_follows_the_contents(tmp_path):
    def of(seed, name):
        frame = clicks(50, seed)
        return Tabular(save(frame, tmp_path / name) if name else frame, **ROLES).fingerprint()

    assert of(0, "a.parquet") == of(0, "b.parquet") != of(1, "a.parquet")
    assert of(0, None) == of(0, None) != of(1, None)


def test_raw_rows_become_inputs_without_paddle():
    description = Tabular(clicks(3), **ROLES).vocabulary()["inputs"]
    row = {"price": "9", "user": None, "item": 7.0, "tags": "a|b"}
    code = f"""if True:
        import sys
        from fleettrain.data import to_inputs
        print(to_inputs({row}, {description})["ids"].ids.tolist(), "paddle" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    cells = [("user", ""), ("item", "7"), ("tags", "a"), ("tags", "b")]
    assert done.stdout == f"{[specified_id(*cell) for cell in cells]} False\n", done.stderr
    assert to_inputs([], description)["ids"].lengths.shape == (0, 3)
    with pytest.raises(DataError, match="no column 'price'"):
        to_inputs([{"prize": 1}], description)


def test_a_model_learns_from_raw_columns_and_its_save_guards_them(tmp_path):
    today = Tabular(save(clicks(3000), tmp_path / "a.parquet"), label="click", keep="row", **ROLES)
    model = lambda: DeepFM(today.num_slots, today.num_dense, hidden=[32])  # noqa: E731
    trainer = Trainer(model(), callbacks=[Checkpoint(tmp_path / "run")], progress=False)
    history = trainer.fit(today, Tabular(clicks(500, 1), "click", **ROLES), epochs=3, batch_size=50)
    assert history[-1]["val_auc"] > 0.9
    trainer.save(tmp_path / "saved")
    later = Trainer(model(), progress=False)
    later.load(tmp_path / "saved")
    unlabelled = Tabular(clicks(9).drop(columns="click"), **ROLES)
    np.testing.assert_array_equal(later.predict(unlabelled), trainer.predict(unlabelled))
    with pytest.raises(DataError, match="by its place"):
        later.predict(Tabular(clicks(9), **{**ROLES, "categorical": ["item", "user"]}))
