import csv
import gzip
import io
import json
import random

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleettrain.data.tables.classes import Classes
from fleettrain.data.tables.table import TableFiles
from fleettrain.errors import DataError

TEXTS = ['say "hi", twice', "two\nlines", "", "具糕 Липи", "007"]
FRAME = pd.DataFrame({"text": TEXTS, "n": [1, 2, 3, 4, 5]})


def read(tmp_path, content, *wanted, **options):
    path = tmp_path / "t.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return TableFiles(path, wanted, **options).read()


def test_every_format_gives_the_same_rows(tmp_path):
    FRAME.to_csv(tmp_path / "a", index=False)
    FRAME.to_csv(tmp_path / "b", sep="\t")
    FRAME.to_json(tmp_path / "c", orient="records", lines=True)
    FRAME[["n", "text"]].to_parquet(tmp_path / "d", row_group_size=2)
    (tmp_path / "e").write_bytes(gzip.compress((tmp_path / "a").read_bytes()))
    (tmp_path / "_SUCCESS").write_text("done")
    fsspec.filesystem("memory").put(str(tmp_path), "/every-format", recursive=True)
    sources = [(FRAME, 1), (pa.table(FRAME), 1), (FRAME.to_dict("records"), 1), (tmp_path, 5)]
    sources += [("memory://every-format", 5), ("memory://every-format/[a-d]", 4)]
    for source, copies in sources:
        rows = TableFiles(source, ["text", "n"], piece_bytes=7).read()
        assert rows.text("text") == TEXTS * copies
        assert rows.numbers("n").tolist() == [1, 2, 3, 4, 5] * copies


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffa,b\r\nx,1\r\ny,2",
        "a,b\rx,1\ry,2\r",
        "A ;B \nx;1\n;\n  \ny;2\n;;\n",
        "Report, May\n\nb,a\n1,x\n2,y\n",
        "sep=;\na;b\nx;1\ny;2\n",
        '"a", "b"\n"x", "1"\n"y", "2"\n',
        "a,b\nx,1,\ny,2,\n",
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, content):
    rows = read(tmp_path, content, "a", "b")
    assert (rows.text("a"), rows.numbers("b").tolist()) == (["x", "y"], [1, 2])


def test_tsv_may_hold_plain_quotes(tmp_path):
    assert read(tmp_path, 'a\tb\n"so\t1\nhe "said"\t2\n', "a").text("a") == ['"so', 'he "said"']
    assert read(tmp_path, 'a,b\n"so",1\n', "a", quoted=False).text("a") == ['"so"']


def test_columns_name_a_file_without_a_header(tmp_path):
    for content in ("x,1\ny,2\n", "a,b\nx,1\ny,2\n"):
        assert read(tmp_path, content, "a", columns=["a", "b"]).text("a") == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,prize\nx,1\n", "no column 'price'. Did you mean 'prize'"),
        ("price,price\n1,1\n", "2 columns named 'price'"),
        ('a,price\n"x\ny",1\n\nz,1 kg\n', r"t.csv, row 2 \(line 5\), column 'price': '1 kg'"),
        ("a,price\nx,1\ny,2,3\n", r"row 2 \(line 3\): expected 2 fields, but found 3"),
        ('a,price\nx,1\n"y,2\n"z",3\n', r"row 2 \(line 3\).*quoted=False"),
        (b"a,price\nx,\xe91\n", "column 'price': this is not UTF-8"),
        ("a,price\nx,1\n".encode("utf-16"), "UTF-16"),
        ('{"price": 1}\n{"price": \n', r"row 2 \(line 2\).*one JSON object"),
        ('// today\n{"price": 1}', r"row 1 \(line 1\).*one JSON object"),
        ("a,P R I C E\nx,1\n", "Did you mean 'P R I C E'"),
        ('[{"price": 1}]', "JSON Lines"),
        (b"PAR1 cut off", "cannot be read"),
        ("a,price\n", "no rows"),
        ("", "no rows"),
        pytest.param("a,price\n" + "x" * (9 << 20), "limit of 4 MiB", id="long"),
    ],
)
def test_errors_name_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, "price").numbers("price")


def test_rows_equal_those_that_the_csv_module_wrote(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        cell = lambda: "".join(rng.choices('ab",;\t\n\r é', k=rng.randrange(6)))  # noqa: E731
        rows = [[cell(), f"k{cell()}"] for _ in range(rng.randrange(1, 20))]
        out = io.StringIO()
        csv.writer(out, delimiter=rng.choice(",;\t")).writerows([["a", "b"], *rows])
        found = read(tmp_path, out.getvalue(), "a", "b", piece_bytes=rng.choice([1, 16, 999]))
        assert [*map(list, zip(found.text("a"), found.text("b"), strict=True))] == rows


def test_lists_in_every_spelling(tmp_path):
    wanted = [["a b", "c"], [], ["7"]]
    pq.write_table(pa.table({"x": wanted}), tmp_path / "p")
    (tmp_path / "j").write_text("\n".join(json.dumps({"x": row}) for row in wanted))
    pd.DataFrame({"x": wanted}).to_csv(tmp_path / "python")
    pd.read_parquet(tmp_path / "p").to_csv(tmp_path / "numpy")
    (tmp_path / "bars").write_text("n,x\n1,a b|c\n2,\n3,7\n")
    assert TableFiles(tmp_path, ["x"]).read().lists("x", "|") == wanted * 5


def classes(labels, names=None):
    return Classes(labels, lambda row, cause: DataError(f"row {row}: {cause}"), names)


def test_names_keep_their_training_numbers():
    train, val = classes(["dog", "cat", "eel "]), classes(["eel", "dog"])
    assert (train.names, train.numbers.tolist()) == (["cat", "dog", "eel"], [1, 0, 2])
    val.follow(train.vocabulary())
    assert (val.count, val.numbers.tolist()) == (3, [2, 1])
    with pytest.raises(DataError, match=r"row 1: 'dgo' is not a class.*'dog'"):
        classes(["cat", "dgo"]).follow(train.vocabulary())
    with pytest.raises(DataError, match=r"classes=\['cat', 'dog', 'eel', 'ant'\]"):
        classes(["ant", "cat"]).follow_in_training(train.vocabulary())
    with pytest.raises(DataError, match="were numbers"):
        val.follow(classes(["0", "1"]).vocabulary())


def test_numbers_stay_as_they_are():
    assert np.array_equal(classes(["10", "2.0", "1.2e+01"]).numbers, [10, 2, 12])
    assert classes(["1", "0"], ["no", "yes"]).numbers.tolist() == [1, 0]
    assert classes(["1", "-1"], [-1, 1]).numbers.tolist() == [1, 0]
    for labels in (["1", "-1"], ["0.5", "1"], ["a", ""], ["cat", "Cat."], ["0", "1", "2", "n/a"]):
        with pytest.raises(DataError, match=r"classes=|missing"):
            classes(labels)
