"""A damaged line gives the row that a per-line parser finds, or an error that points at it."""

import random

import numpy as np
import pytest

from fleettrain.errors import DataError
from tests.data.clicks.text_formats import FORMATS, read

PIECES = [
    *(bytes([byte]) for byte in b'\t\t  ::019.eE+-",;afx\r\0\x0b\xff'),
    *(b"", b"", b"", b"nan", b"inf", b"1e39", b"e-400", b"e99999999999", b"0" * 30, b"9" * 20),
    *(b"18446744073709551616", b" click:1", b" 1:1", b" x:1", b" 1 ", "é".encode()),
]


def damage(line, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(line) + 1)
        line = line[:at] + rng.choice(PIECES) + line[at + rng.choice([0, 0, 1, 1, 3, 20, 999]) :]
    return line


def check_damaged_line(path, form, seed):
    """Returns whether the line was accepted."""
    rng = random.Random(seed)
    good = [form.line(rng).encode() for _ in range(12)]
    line = damage(good[0], rng)
    path.write_bytes(b"\n".join([*good, line]) + rng.choice([b" ", b"\n", b"\r\n"]))
    if not line.strip(b" \t\r,;"):
        assert len(read(form.reader(path))) == len(good)
        return True
    try:
        expected = form.parse(line.rstrip(b" \r").decode(errors="replace"))
    except ValueError:
        with pytest.raises(DataError, match=f"{path.name}, line 13: "):
            read(form.reader(path))
        return False
    dense, *rest = read(form.reader(path))[12]
    assert tuple(rest) == expected[1:], line
    np.testing.assert_allclose(dense, expected[0], rtol=2e-7, atol=1e-44, err_msg=repr(line))
    return True


def check_noise(path, form, seed):
    """Damage to the first line, which sets the layout, or to line ends, causes no other error."""
    rng = random.Random(seed)
    text = "\n".join(form.line(rng) for _ in range(rng.randint(1, 3))).encode()
    path.write_bytes(rng.choice([damage(text, rng), b"\x1f\x8b" + text, rng.randbytes(99)]))
    try:
        rows = read(form.reader(path, buffer_bytes=rng.choice([1, 500, 10**6])), shuffle=True)
    except DataError as error:
        assert path.name in str(error)
    else:
        assert rows and all(np.isfinite(row[0]).all() for row in rows)


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_lines(tmp_path, name):
    accepted = [check_damaged_line(tmp_path / "part", FORMATS[name], seed) for seed in range(200)]
    assert 10 < sum(accepted) < 190


@pytest.mark.parametrize("name", FORMATS)
def test_noise(tmp_path, name):
    for seed in range(100):
        check_noise(tmp_path / "part", FORMATS[name], seed)
