"""Files with random damage, and what reads them. Each must be read, or refused in plain words.

tests/test_fuzz.py runs a few of each kind. For more: `python -m tests.fuzz ROUNDS [KIND ...]`.
"""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fleettrain import Trainer
from fleettrain.data import ImageList, Tabular, Texts
from fleettrain.data.plan import Plan
from fleettrain.data.text.tokenizer import Tokenizer
from fleettrain.errors import CheckpointError, ConfigError, DataError
from fleettrain.models import Bert
from tests.models.pretrained import tiny

COLUMNS = {
    "label": [0, 1, 1, 0, 1, 0],
    "price": [0.5, 2, None, 3.5, 1e6, -1],
    "user": ["ann", "bo", "", "é", "ann", "7"],
    "tags": [["a", "b"], [], ["c"], ["a"], ["b", "c"], ["a"]],
    "text": ["the lemon", 'a "sour", honey', "", "你好\nмир", "is not", "coffee"],
    "image": ["a.png"] * 6,
}
TEXTS = [
    *("", " ", "nan", "inf", "-1", "1e999", "1.5", "9" * 5000, "[", "[[1]]", "['a", '["\\x"]'),
    *("[1 ... 2]", "{}", "\0", "\ud800", "²", "=1", "..", "/", "a|b", '"', "['\\N']", "Total"),
]
VALUES = [
    *(None, True, 0, -1, 3, 10**6, 2**31, 2**64, 10**400, 0.5, float("nan"), float("inf")),
    *([], [None], [[]], [1, "a"], [[1], 2], [0, 0], [2**62, 0], [1] * 70, ["a"], [{"a": 1}]),
    *({}, {"a": None}, {"a": {"b": [1]}}, {"0": 1}, {"content": 1}, {"": 1}, *TEXTS),
]
_NOT_UTF8 = pa.array([b"[\xff]"] * 6).view(pa.string())
ARRAYS = [
    *(pa.nulls(6), _NOT_UTF8, _NOT_UTF8.dictionary_encode(), pa.array([b"\xff"] * 6)),
    pa.ListArray.from_arrays(range(7), _NOT_UTF8),
    pa.array(np.arange(6, dtype=np.float16)),
    *(
        pa.array([value] * 5 + [last], kind)
        for value, kind in [
            (2**62, pa.timestamp("us")),
            (1, pa.timestamp("ns", "Nowhere/Town")),
            (2**31 - 1, pa.date32()),
            (2**62, pa.duration("s")),
            (datetime.time(1), None),
            (2**64 - 1, pa.uint64()),
            (1e300, None),
            (True, None),
            (decimal.Decimal("1.5"), None),
            (b"ab", pa.binary(2)),
            (b"0123456789abcdef", pa.binary(16)),
            ("a", pa.large_string()),
            ({"a": 1}, None),
            ([("a", 1)], pa.map_(pa.string(), pa.int8())),
            ([[1]], None),
            ([{"a": 1}], None),
            ([None], None),
            ([1.5, None], None),
            ([2**62], pa.list_(pa.timestamp("us"))),
        ]
        for last in (value, None)
    ),
    pa.array([[1, 2]] * 6, pa.list_(pa.int8(), 2)),
]


def damage(rng, content):
    content = bytearray(content)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(content) + 1)
        new = rng.choice([rng.choice(b'",\t\n\r\0\xff[]{|9.e\\'), rng.randrange(256)])
        content[at : at + rng.choice([0, 1, 1, 1, 1, 1, 9, 10**9])] = [new]
    return bytes(content)


def alter(rng, value):
    """A JSON value with one part of it replaced, renamed or removed."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.08:
        return rng.choice(VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.85:
        value[key] = alter(rng, value[key])
    elif (old := value.pop(key)) and isinstance(value, dict):
        value[rng.choice(TEXTS)] = old
    return value


def table(rng, folder):
    """A table in any format, with odd values, damaged bytes or both."""
    kind, odd = rng.choice(["csv", "tsv", "jsonl", "parquet", "parquet"]), rng.random() < 0.6
    columns, name = dict(COLUMNS), rng.choice(list(COLUMNS))
    if odd and kind == "parquet":
        columns[name] = rng.choice(ARRAYS)
    elif odd:
        value, share = rng.choice(VALUES), rng.choice([0.3, 1])
        columns[name] = [value if rng.random() < share else old for old in columns[name]]
    if kind == "parquet":
        packing = rng.choice(["none", "snappy"])
        pq.write_table(pa.table(columns), sink := io.BytesIO(), 4, compression=packing)
        content = sink.getvalue()
    else:
        rows, text = list(zip(*columns.values(), strict=True)), io.StringIO()
        if kind == "jsonl":
            text.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
        else:
            cells = ([str(cell).replace("\0", "\1") for cell in row] for row in [columns, *rows])
            csv.writer(text, delimiter=",\t"[kind == "tsv"]).writerows(cells)
        content = text.getvalue().replace("\1", "\0").encode(errors="surrogatepass")
        content = gzip.compress(content, mtime=0) if rng.random() < 0.1 else content
    if not odd or rng.random() < 0.2:
        content = damage(rng, content)
    (path := folder / f"rows.{kind}").write_bytes(content)
    return path


def tabular(rng, folder):
    options = rng.choice(
        [{}, {"keep": list(COLUMNS)}, {"classes": [0, 1]}, {"decimal": ","}, {"weight": "label"}]
    )
    roles = {"numeric": "price", "categorical": "user", "lists": "tags"}
    reader = Tabular(table(rng, folder), "label", **roles, **options)
    for data, rows in reader.batches(Plan(5, shuffle=True)):
        assert data["ids"].lengths.sum() == len(data["ids"].ids)
        assert np.isfinite(data["dense"]).all() and len(data["label"]) == rows


def texts(rng, folder):
    options = rng.choice(
        [
            {"label": "label"},
            {"text": ["text", "user"], "label": "label", "regression": True, "weight": "label"},
            {"text": "tags", "label": "tags", "words": True},
            {"mask": 0.5},
        ]
    )
    reader = Texts(table(rng, folder), tokenizer=tiny.word_piece(folder / "words"), **options)
    assert sum(rows for _, rows in reader.batches(Plan(5))) == len(reader)


def image_list(rng, folder):
    Image.new("RGB", (4, 4)).save(folder / "a.png")
    options = rng.choice([{}, {"image": "image", "label": "label"}, {"label": "label"}])
    next(ImageList(table(rng, folder), **options).batches(Plan(2)), None)


def _alter_file(rng, path):
    content = path.read_bytes()
    if rng.random() < 0.2 or path.suffix == ".txt":
        content = damage(rng, content)
    elif path.suffix == ".json":
        content = json.dumps(alter(rng, json.loads(content))).encode()
    else:
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:end])
        if rng.random() < 0.5:
            header = alter(rng, header)
        else:  # whole, but not what the model needs
            tensor = header[rng.choice([key for key in header if key != "__metadata__"])]
            size = int(np.prod(tensor["shape"]))
            shapes = [[size], [1, size], [size, 1, 1], [size] + [1] * 70, tensor["shape"][::-1]]
            tensor.update(rng.choice([{"dtype": "I32"}, {"shape": rng.choice(shapes)}]))
        text = json.dumps(header).encode()
        content = struct.pack("<Q", len(text)) + text + content[end:]
    path.write_bytes(content)


def pretrained(rng, folder):
    shutil.rmtree(folder := folder / "model", ignore_errors=True)
    tiny.publish(folder, *rng.choice(tiny.MODELS))
    if rng.random() < 0.3:
        for name, content in Tokenizer(folder).files(30, True).items():
            (folder / name).write_bytes(content)
    if rng.random() < 0.3:
        shard = (folder / "model.safetensors").rename(folder / "model-1-of-1.safetensors")
        index = {"weight_map": {"a": shard.name}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _alter_file(rng, rng.choice([*sorted(folder.iterdir()), folder / "config.json"]))
    model = Bert.from_pretrained(folder, rng.choice([None, None, 2]))
    model(paddle.to_tensor([[2, 3]]))
    Texts({"text": tiny.TEXTS}, tokenizer=folder)


def weight_file(rng, folder):
    from safetensors.numpy import save_file

    weights = {"weight": np.ones((2, 3), np.float32), "bias": np.ones(3, np.float32)}
    save_file(weights, path := folder / "a.safetensors", rng.choice([None, {"format": "np"}]))
    _alter_file(rng, path)
    Trainer(paddle.nn.Linear(2, 3)).load(path, strict=rng.random() < 0.5)


KINDS = {kind.__name__: kind for kind in (tabular, texts, image_list, pretrained, weight_file)}


def outcome(kind, seed, folder):
    """Whether it was "read" or "refused". Any other error is a fault."""
    try:
        KINDS[kind](random.Random(seed), folder)
    except (DataError, ConfigError, CheckpointError) as error:
        assert len(str(error)) < 20_000
        return "refused"
    return "read"


if __name__ == "__main__":
    for kind in sys.argv[2:] or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(int(sys.argv[1])):
                print(kind, seed, end=" ", flush=True)
                print(outcome(kind, seed, Path(folder)))
