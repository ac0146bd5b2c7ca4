import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from fleettrain.data import Criteo
from fleettrain.data.plan import Plan
from fleettrain.errors import ConfigError, DataError
from tests.data.clicks.text_formats import HEADER, criteo_line, parse_criteo, read, save

LINES = [criteo_line(random.Random(seed)) for seed in range(40)]
TABLE = [line.split("\t") for line in LINES]
ROWS = [parse_criteo(line) for line in LINES]
PLAIN = ["1", *"0123456789012", *["12345678"] * 26]


def join(table, separator="\t"):
    return [separator.join(fields) for fields in table]


def with_id(table):
    return [[str(10_000_000 + number), *fields] for number, fields in enumerate(table)]


def as_floats(fields):
    return [f"{field}.0" if field and i < 14 else field for i, field in enumerate(fields)]


def test_batches(tmp_path):
    path = save(tmp_path / "part", join([["1", "", "-2", "0", "5000000", *PLAIN[5:]]] * 3))
    dense, ids, label = next(Criteo(path).batches(Plan(2))).data
    assert (dense.shape, ids.shape, label.shape) == ((2, 13), (2, 26), (2,))
    assert (dense.dtype, ids.dtype, label.dtype) == (np.float32, np.int64, np.int64)
    np.testing.assert_allclose(dense[0, :4], [0, -math.log(3), 0, math.log(5000001)], rtol=1e-6)
    assert next(Criteo(path, label_dtype="float32").batches(Plan(2))).data[2].dtype == np.float32


@pytest.mark.parametrize("buckets", [None, 10**6])
def test_ids_differ_between_columns_and_tokens(tmp_path, buckets):
    tokens = ["", "00000000", "12345678", "1234e567", "ffffffff"]
    path = save(tmp_path / "part", join(PLAIN[:14] + [token] * 26 for token in tokens))
    ids = np.array([row[1] for row in read(Criteo(path, buckets=buckets))])
    assert len(np.unique(ids)) == 5 * 26
    assert ids.min() >= 0 and ids.max() < (buckets or 2**63)


def test_the_fewest_buckets_still_tell_columns_and_missing_tokens_apart(tmp_path):
    path = save(tmp_path / "part", LINES)
    expected = [[2 * i + bool(token) for i, token in enumerate(row[14:])] for row in TABLE]
    assert [row[1] for row in read(Criteo(path, buckets=52))] == expected
    with pytest.raises(ConfigError, match="52 or more"):
        Criteo(path, buckets=51)


def test_ids_are_the_same_in_another_process(tmp_path):
    script = (
        "import sys; from fleettrain.data import Criteo, plan;"
        "print(next(Criteo(sys.argv[1]).batches(plan.Plan(1))).data[1][0].tolist())"
    )
    command = [sys.executable, "-c", script, save(tmp_path / "part", LINES)]
    variables = os.environ | {"PYTHONHASHSEED": "123"}
    assert subprocess.check_output(command, env=variables, timeout=120) == b"%r\n" % ROWS[0][1]


FORMS = {
    "commas": join(TABLE, ","),
    "header": join([HEADER, *TABLE], ","),
    "semicolons": join([HEADER, *TABLE, [""] * 40], ";"),
    "padded": join([HEADER, *TABLE], " , "),
    "quoted": join([[f'"{field}"' for field in row] for row in [HEADER, *TABLE]], ","),
    "Id and header": join([["Id", "Label", *HEADER[1:]], *with_id(TABLE)], ","),
    "Id alone": join(with_id(TABLE), ","),
    "unnamed index": join([["", *HEADER], *with_id(TABLE)], ","),
    "label last": join([*row[1:], row[0]] for row in [HEADER, *TABLE]),
    "other names": join([["y", *(f"feature_{i}" for i in range(39))], *TABLE]),
    "numbered header": join([map(str, range(40)), *TABLE], ","),
    "floats": join(map(as_floats, TABLE)),
    "upper case": [line.upper() for line in LINES],
    "stripped": [line.rstrip() for line in LINES],
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_in_the_wild(tmp_path, name):
    assert read(Criteo(save(tmp_path / "part.csv", FORMS[name]))) == ROWS


def test_each_file_has_its_own_form(tmp_path):
    for name, lines in FORMS.items():
        save(tmp_path / name, lines)
    save(tmp_path / "header alone", join([HEADER]))
    rows = read(Criteo(tmp_path, buffer_bytes=9999), shuffle=True)
    assert sorted(rows) == sorted(ROWS * len(FORMS))


@pytest.mark.parametrize("header", [[], [HEADER]])
def test_a_test_file_has_no_labels(tmp_path, header):
    reader = Criteo(save(tmp_path / "test", join(row[1:] for row in header + TABLE)))
    assert reader.labelled is False
    assert read(reader) == [row[:2] for row in ROWS]


def test_39_fields_are_told_apart(tmp_path):
    assert Criteo(save(tmp_path / "stripped", join([PLAIN[:-1]]))).labelled is True
    assert Criteo(save(tmp_path / "test", join([PLAIN[1:]]))).labelled is False
    assert Criteo(tmp_path / "stripped", labelled=False).labelled is False
    with pytest.raises(DataError, match=r"stripped has labels and .*test has none"):
        Criteo(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["2", *PLAIN[1:]], "column label: '2' is not 0 or 1"),
        (["", *PLAIN[1:]], "column label: '' is not 0 or 1"),
        (["1", "1.382", *PLAIN[2:]], "column I1: '1.382' is not a whole number"),
        ([*PLAIN[:-1], "1.23E+07"], r"column C26: '1.23E\+07' is not a token"),
        ([*PLAIN, "7"], "expected 40 fields, found more"),
        (PLAIN[:5], "expected 40 fields, found only 5"),
        (HEADER, "column label: 'label' is not 0 or 1"),
    ],
)
def test_bad_fields(tmp_path, fields, message):
    with pytest.raises(DataError, match=f"part, line 2: {message}"):
        read(Criteo(save(tmp_path / "part", join([PLAIN, fields, PLAIN]))))


def test_labels_that_are_all_wrong_are_not_taken_for_counts(tmp_path):
    with pytest.raises(DataError, match="line 1: column label: '-1'"):
        read(Criteo(save(tmp_path / "part", join(["-1", *row[1:]] for row in TABLE))))


def test_a_file_that_is_cut_off(tmp_path):
    (tmp_path / "part").write_text("\n".join(join([PLAIN] * 9))[:-30])
    with pytest.raises(DataError, match="line 9: the file is cut off"):
        Criteo(tmp_path / "part")


def test_headers(tmp_path):
    with pytest.raises(DataError, match="line 1: the header needs one column named C26"):
        Criteo(save(tmp_path / "part", join([HEADER[:-1], *TABLE])))
    with pytest.raises(DataError, match="no rows"):
        read(Criteo(save(tmp_path / "part", join([HEADER]))))


def test_later_data_must_hash_as_the_training_data_did(tmp_path):
    path = save(tmp_path / "day", ["\t".join(["1", *["0"] * 13, *["68fd1e64"] * 26])])
    Criteo(path, buckets=520).follow(trained := Criteo(path, buckets=520).vocabulary())
    with pytest.raises(DataError, match="Pass buckets=520"):
        Criteo(path).follow(trained)
