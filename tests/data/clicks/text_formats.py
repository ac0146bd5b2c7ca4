"""Seeded lines of each text format, and slow per-line parsers that say what they mean.

A row is (dense, ids, label) in plain lists. A parser raises ValueError for a line it refuses.
"""

import math
import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from fleettrain.data import Criteo, MultiSlot, Ragged, SlotText
from fleettrain.data.plan import Plan

HEADER = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
SLOTS = ["user", "7", "a_name_of_several_words", "a_name_of_several_wordz", "词"]
TYPES = {"show": "uint64", "a": "uint64", "x": "float32", "click": "uint64", "b": "uint64"}


def unbatch(batch):
    if not batch.rows:
        assert batch.data is None
        return []
    dense, ids, *label = batch.data
    if isinstance(ids, Ragged):
        assert ids.lengths.sum() == len(ids.ids)
        flat = iter(ids.ids.view(np.uint64).tolist())
        ids = [[[next(flat) for _ in range(n)] for n in row] for row in ids.lengths.tolist()]
    else:
        ids = ids.tolist()
    assert len(ids) == batch.rows
    return list(zip(dense.tolist(), ids, *(array.tolist() for array in label), strict=True))


def read(reader, batch_size=16, **plan):
    return [row for batch in reader.batches(Plan(batch_size, **plan)) for row in unbatch(batch)]


def save(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def require(condition):
    if not condition:
        raise ValueError


def number(text):
    require(re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text))
    require(abs(float(text)) < 3.4028236e38)
    return float(text)


def single(value):
    return float(np.float32(value))


def whole(text, limit=2**53):
    underflows = number(text) == 0 and re.match("[^eE]*[1-9]", text)
    require(number(text).is_integer() and abs(number(text)) < limit and not underflows)
    return int(number(text))


def uint64(text):
    require(re.fullmatch("[0-9]+", text) and int(text) < 2**64)
    return int(text)


def token_id(column, token):
    mixed = (((column + 1) << 33) + (int(token, 16) + 1 if token else 0)) * 0x9E3779B97F4A7C15
    mixed %= 2**63
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 % 2**63
    return mixed ^ mixed >> 29


def random_id(rng):
    return rng.choice(
        [0, 2**63, 2**64 - 1, rng.getrandbits(64), rng.getrandbits(rng.randint(1, 64))]
    )


def random_float(rng):
    return rng.choice(["{}", "{:.3f}", "{:e}", "{:.25f}"]).format(
        rng.gauss(0, 10 ** rng.randint(-6, 6))
    )


def criteo_line(rng):
    counts = [rng.choice(["", 0, -2, rng.randrange(50), rng.randrange(10**6)]) for _ in range(13)]
    tokens = [f"{rng.getrandbits(32):08x}" for _ in range(26)]
    tokens[1:] = [rng.choice(["", "12345678", "1234e567", t, t, t]) for t in tokens[1:]]
    return "\t".join(map(str, [rng.randrange(2), *counts, *tokens]))


def parse_criteo(line):
    fields = [field.strip(" ") for field in line.split("\t")]
    require(len(fields) > 14 and not any(fields[40:]))
    fields = [re.sub('^"(.*)"$', r"\1", field) for field in (fields + [""] * 40)[:40]]
    counts = [whole(field or "0", math.inf) for field in fields[1:14]]
    require(number(fields[0]) in (0, 1))
    require(all(re.fullmatch("[0-9a-fA-F]{0,8}", token) for token in fields[14:]))
    dense = [single(math.copysign(math.log1p(abs(count)), count)) for count in counts]
    return dense, [token_id(*pair) for pair in enumerate(fields[14:])], whole(fields[0])


def slot_line(rng, order=1):
    pairs = [(rng.choice([*SLOTS, "unused"]), random_id(rng)) for _ in range(rng.randint(1, 12))]
    pairs += [("x", random_float(rng)) for _ in range(rng.choice([0, 2, 2]))]
    pairs += [("click" if order == 1 else "1", rng.randrange(2)), ("user", rng.getrandbits(64))]
    rng.shuffle(pairs)
    return " ".join(":".join(map(str, pair[::order])) for pair in pairs)


def parse_slots(line, order=1):
    values = defaultdict(list)
    for token in re.findall("[^ \t]+", line):
        name, value = token.split(":", 1)[::order]
        require(name and ":" not in name and min(token) > " ")
        values[name].append(value)
    (label,) = values["click" if order == 1 else "1"]
    first, second = [single(number(value)) for value in values["x"]] or [0, 0]
    return [first, second], [[uint64(v) for v in values[name]] for name in SLOTS], whole(label)


def multislot_line(rng):
    first = [rng.getrandbits(64), *(random_id(rng) for _ in range(rng.randrange(6)))]
    last = [random_id(rng) for _ in range(rng.randrange(4))]
    slots = [[1], first, [random_float(rng), random_float(rng)], [rng.randrange(2)], last]
    return " ".join(str(token) for slot in slots for token in [len(slot), *slot])


def parse_multislot(line):
    tokens, slots = re.findall("[^ \t]+", line), []
    while tokens:
        count = uint64(tokens[0])
        require(count < len(tokens))
        slots.append(tokens[1 : count + 1])
        tokens = tokens[count + 1 :]
    _, a, (first, second), (label,), b = slots
    ids = [[uint64(value) for value in slot] for slot in (a, b)]
    return [single(number(first)), single(number(second))], ids, whole(label)


class Format(NamedTuple):
    reader: object
    line: object
    parse: object


FORMATS = {
    "criteo": Format(Criteo, criteo_line, parse_criteo),
    "name:value": Format(partial(SlotText, slots=SLOTS, dense={"x": 2}), slot_line, parse_slots),
    "value:name": Format(
        partial(SlotText, slots=SLOTS, dense={"x": 2}, dialect="value:name"),
        partial(slot_line, order=-1),
        partial(parse_slots, order=-1),
    ),
    "multislot": Format(
        partial(MultiSlot, slots=TYPES, ignore=["show"]), multislot_line, parse_multislot
    ),
}
