import gzip
import json
import random

import fsspec
import numpy as np
import pytest

from fleettrain.data import Criteo, SlotText, Tabular, to_inputs
from fleettrain.data.plan import Plan
from fleettrain.errors import DataError
from tests.data.tables.test_tabular import ROLES, clicks, passes, save
from tests.storage import s3

NAMES = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


def criteo_rows(count):
    rng = random.Random(0)
    counts = lambda: [rng.choice([None, -2, 0, 5000]) for _ in range(13)]  # noqa: E731
    tokens = lambda: [rng.choice([None, "1234e567", "00000007"]) for _ in range(25)]  # noqa: E731
    return [[*counts(), *tokens(), f"{row:08x}"] for row in range(count)]


def criteo_text(rows):
    cells = ([1, *("" if value is None else value for value in row)] for row in rows)
    return "".join("\t".join(map(str, row)) + "\n" for row in cells).encode()


def test_a_table_on_s3_reads_as_on_disk(tmp_path, bucket):
    for name in ("a.parquet", "b.csv", "c.csv.gz"):
        save(clicks(90), tmp_path / name)
    (tmp_path / "_SUCCESS").write_text("done")
    fsspec.filesystem("s3").put(f"{tmp_path}/", f"{bucket}/day", recursive=True)
    for ending in ("", "/*.parquet"):
        local, remote = (
            Tabular(f"{folder}{ending}", "click", keep="row", buffer_bytes=30_000, **ROLES)
            for folder in (tmp_path, f"{bucket}/day")
        )
        assert passes(remote, 50, shuffle=True) == passes(local, 50, shuffle=True)
        assert remote.fingerprint() == local.fingerprint()
    with pytest.raises(DataError, match="no such file"):
        Tabular(f"{bucket}/night/*.parquet", **ROLES)
    fsspec.filesystem("s3").rm(f"{bucket}/day/a.parquet")
    with pytest.raises(DataError, match=r"s3://.*a\.parquet: cannot be read"):
        remote.fingerprint()


def test_a_click_log_on_s3_reads_as_on_disk(tmp_path, bucket):
    text = criteo_text(criteo_rows(30))
    (tmp_path / "a").write_bytes(text)
    (tmp_path / "b").write_bytes(gzip.compress(text))
    fsspec.filesystem("s3").put(f"{tmp_path}/", f"{bucket}/logs", recursive=True)
    local, remote = (Criteo(path, buffer_bytes=1 << 17) for path in (tmp_path, f"{bucket}/logs"))
    for shuffle in (False, True):
        ours, theirs = (next(r.batches(Plan(99, shuffle=shuffle))) for r in (remote, local))
        assert ours.rows == 60
        np.testing.assert_equal(ours, theirs)
    assert remote.fingerprint() == local.fingerprint()
    fsspec.filesystem("s3").pipe(f"{bucket}/bad", text + b"x\t1\n")
    with pytest.raises(DataError, match=r"s3://.*bad, line 31"):
        list(Criteo(f"{bucket}/bad").batches(Plan(99)))


def described(reader):
    return json.loads(json.dumps(reader.vocabulary()["inputs"], sort_keys=True))


@pytest.mark.parametrize("buckets", [None, 2600])
def test_raw_criteo_rows_give_the_readers_inputs(tmp_path, buckets):
    (tmp_path / "a").write_bytes(criteo_text(rows := criteo_rows(9)))
    reader = Criteo(tmp_path, buckets=buckets)
    inputs = to_inputs([dict(zip(NAMES, row, strict=True)) for row in rows], described(reader))
    np.testing.assert_equal(
        (inputs["dense"], inputs["ids"]), next(reader.batches(Plan(9))).data[:2]
    )
    with pytest.raises(DataError, match="Tabular"):
        reader.follow(Tabular(clicks(1), **ROLES).vocabulary())


def test_raw_slots_give_the_readers_inputs(tmp_path):
    (tmp_path / "a").write_text(f"click:1 u:7 h:3 h:{2**64 - 1} z:0.5 z:2 a:1\nclick:0 u:8 a:3\n")
    reader = SlotText(tmp_path, ["u", "h"], dense={"z": 2, "a": 1})
    rows = [{"u": 7, "h": [3, 2**64 - 1], "z": [0.5, 2], "a": 1}, {"u": "8", "a": 3.0}]
    inputs = to_inputs(rows, described(reader))
    np.testing.assert_equal(
        (inputs["dense"], inputs["ids"]), next(reader.batches(Plan(9))).data[:2]
    )
