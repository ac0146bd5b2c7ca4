"""Input far past each stated limit is refused, by a process that could not hold it."""

import gzip
import re
import resource
import struct
import zlib
from pathlib import Path

import numpy as np
import paddle
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleettrain import Trainer
from fleettrain.config.yaml_file import read_yaml
from fleettrain.data import Criteo, ImageList, MultiSlot, SlotText, Tabular, Texts
from fleettrain.data.plan import Plan
from fleettrain.errors import CheckpointError, ConfigError, DataError
from fleettrain.models import Bert
from tests import jobs
from tests.models.pretrained import tiny

CASES = {
    "a long line": (lambda: Criteo("endless"), "4 MiB"),
    "a long line in gzip": (lambda: SlotText("endless.gz"), "4 MiB"),
    "a long line in a list": (lambda: ImageList("endless.gz"), "4 MiB"),
    "ids in a slot": (lambda: MultiSlot("count", ["label", "ids"]), "100,?000"),
    "pixels": (lambda: ImageList("list.txt"), "80,000,000"),
    "YAML": (lambda: read_yaml("endless"), "KiB"),
    "a row of CSV": (lambda: column("row.csv"), "4 MiB"),
    "a row of JSON Lines": (lambda: texts("row.jsonl.gz"), "4 MiB"),
    "a header": (lambda: column("endless.gz"), "256 KiB"),
    "a header of spaces": (lambda: column("comment.csv"), "no column"),
    "nesting in JSON Lines": (lambda: column("deep.jsonl"), "row 2.*limit of 16"),
    "nesting past the stack": (lambda: column("deeper.jsonl"), "row 2.*limit of 16"),
    "keys in JSON Lines": (lambda: column("keys.jsonl"), "row 257.*256 different keys"),
    "items in a list": (lambda: column("items.csv"), "100,000"),
    "an open quote in a list": (lambda: column("quotes.csv"), "not a list"),
    "a list in Parquet": (lambda: column("list.parquet"), "64 MiB"),
    "repeats in Parquet": (lambda: texts("repeats.parquet"), "memory"),
    "a text in Parquet": (lambda: texts("text.parquet"), "4 MiB"),
    "a label": (lambda: texts("label.csv", label="a"), "4,096"),
    "config.json": (lambda: Bert.from_pretrained("long"), "16 MiB"),
    "nesting in config.json": (lambda: Bert.from_pretrained("deep"), "limit of 32"),
    "a model's width": (lambda: Bert.from_pretrained("wide"), "the files hold"),
    "a model's layers": (lambda: Bert.from_pretrained("layers"), "the files hold"),
    "an index of weights": (lambda: Bert.from_pretrained("index"), "16 MiB"),
    "a word list": (lambda: Bert.from_pretrained("words"), "64 MiB"),
    "a header of weights": (lambda: load("header.safetensors"), "16 MiB"),
    "bytes after the weights": (lambda: load("after.safetensors"), "damaged"),
}


def column(path):
    return Tabular(path, lists="a", list_separator="|")


def texts(path, **options):
    return Texts(path, "a", tokenizer="wide", **options)


def load(path):
    Trainer(paddle.nn.Linear(1, 1)).load(path)


def endless(path, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(2**33)


def write_tables():
    endless("row.csv", b"a\n1\n")
    Path("row.jsonl.gz").write_bytes(gzip.compress(b'{"a": "') + Path("endless.gz").read_bytes())
    for name, text in {
        "comment.csv": "#" + " " * 200_000 + "b",
        "deep.jsonl": '{"a": []}\n{"a": ' + "[" * 500 + "]" * 500 + "}",
        "deeper.jsonl": '{"a": []}\n{"a": ' + "[" * 100_000,
        "keys.jsonl": "".join(f'{{"a": {{"{n}": 1}}}}\n' for n in range(30_000)),
        "items.csv": "a\n" + "1|" * 10**6,
        "quotes.csv": "a\n['" + "\\'" * 200_000 + "]",
        "label.csv": "a\n" + "1" * 10**6 + "x",
    }.items():
        Path(name).write_text(text)
    repeats = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["a" * 2**18])
    for name, values in {
        "list.parquet": pa.ListArray.from_arrays([0, 10**7], np.zeros(10**7, bool)),
        "repeats.parquet": repeats,
        "text.parquet": ["a " * 2**22],
    }.items():
        pq.write_table(pa.table({"a": values}), name, store_schema=False)


def write_models():
    tiny.publish(Path("wide"), hidden_size=2**30)
    tiny.publish(Path("layers"), num_hidden_layers=10**9)
    for name in ("long", "deep", "index", "words"):
        tiny.publish(Path(name))
    Path("deep/config.json").write_text('{"a":' * 100_000)
    for path in ("long/config.json", "index/model.safetensors.index.json", "words/vocab.txt"):
        endless(path)
    endless("header.safetensors", struct.pack("<Q", 2**32))
    endless("after.safetensors", Path("wide/model.safetensors").read_bytes())


def png_header(side):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99)))


def refusals():
    endless("endless", b"1" * 2**23)
    Path("endless.gz").write_bytes(gzip.compress(b"1" * 2**24) * 512)
    Path("count").write_text("1 0 1000000" + " 7" * 10**6)
    Path("huge.png").write_bytes(png_header(60_000))
    Path("list.txt").write_text("huge.png 0\n")
    write_tables()
    write_models()
    cap = psutil.Process().memory_info().data + 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    messages = {}
    for name, (read, _) in CASES.items():
        with pytest.raises((DataError, ConfigError, CheckpointError)) as raised:
            list(read().batches(Plan(8)))
        messages[name] = str(raised.value)
    return messages


@pytest.fixture(scope="module")
def messages():
    return jobs.call(refusals, 1, timeout=120)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_refusal_names_the_limit(messages, name):
    assert re.search(CASES[name][1], messages[name])
