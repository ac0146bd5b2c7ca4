"""Input far past each stated limit is refused, by a process that could not hold it."""

import gzip
import re
import resource
import struct
import zlib
from pathlib import Path

import psutil
import pytest

from fleettrain.config.yaml_file import read_yaml
from fleettrain.data import Criteo, ImageList, MultiSlot, SlotText
from fleettrain.data.plan import Plan
from fleettrain.errors import ConfigError, DataError
from tests import jobs

CASES = {
    "a long line": (lambda: Criteo("endless"), "4 MiB"),
    "a long line in gzip": (lambda: SlotText("endless.gz"), "4 MiB"),
    "a long line in a list": (lambda: ImageList("endless.gz"), "4 MiB"),
    "ids in a slot": (lambda: MultiSlot("count", ["label", "ids"]), "100,?000"),
    "pixels": (lambda: ImageList("list.txt"), "80,000,000"),
    "YAML": (lambda: read_yaml("endless"), "KiB"),
}


def png_header(side):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99)))


def refusals():
    with open("endless", "wb") as file:
        file.write(b"1" * 2**23)
        file.truncate(2**33)
    Path("endless.gz").write_bytes(gzip.compress(b"1" * 2**24) * 512)
    Path("count").write_text("1 0 1000000" + " 7" * 10**6)
    Path("huge.png").write_bytes(png_header(60_000))
    Path("list.txt").write_text("huge.png 0\n")
    cap = psutil.Process().memory_info().data + 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    messages = {}
    for name, (read, _) in CASES.items():
        with pytest.raises((DataError, ConfigError)) as raised:
            list(read().batches(Plan(8)))
        messages[name] = str(raised.value)
    return messages


@pytest.fixture(scope="module")
def messages():
    return jobs.call(refusals, 1, timeout=120)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_refusal_names_the_limit(messages, name):
    assert re.search(CASES[name][1], messages[name])
