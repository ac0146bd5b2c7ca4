import random

import numpy as np

from fleettrain.data import MultiSlot
from tests.data.clicks.text_formats import random_float, read, save


def test_ids_of_every_length(tmp_path):
    ids = [10**digits + step for digits in range(20) for step in (-1, 0, 1)] + [2**64 - 1]
    lines = [f"2 {value} {value:030}" for value in ids]
    rows = read(MultiSlot(save(tmp_path / "part", lines), ["id"], label=None))
    assert rows == [([], [[value, value]]) for value in ids]


def test_floats_round_as_python_does(tmp_path):
    rng = random.Random(0)
    texts = [random_float(rng) for _ in range(5000)]
    texts += ["3.4028235e38", "1e-45", "1e-999", "-0", "+.5", "5.", "1" + "0" * 30, "0e999"]
    path = save(tmp_path / "part", [f"1 {text}" for text in texts])
    rows = read(MultiSlot(path, {"x": "float32"}, label=None), 1000)
    assert [row[0][0] for row in rows] == np.float32([float(text) for text in texts]).tolist()
