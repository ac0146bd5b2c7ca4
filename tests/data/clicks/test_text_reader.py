"""What all text readers share: sources, order, sharding, resuming and limits."""

import gzip
import random
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

from fleettrain.data import MultiSlot
from fleettrain.data.files import BOM, MAX_LINE_BYTES
from fleettrain.data.plan import Plan
from fleettrain.errors import DataError
from tests.data.clicks.text_formats import FORMATS, read, save, unbatch


@pytest.fixture(params=FORMATS)
def form(request):
    return FORMATS[request.param]


def lines_of(form, count, seed=0):
    rng = random.Random(seed)
    return [form.line(rng) for _ in range(count)]


def numbered(path, numbers):
    """A file whose labels say which row is which."""
    text = "".join(f"1 {number} 1 7\n" for number in numbers).encode()
    path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
    return path


def numbers(source, buffer_bytes=1 << 20, **plan):
    reader = MultiSlot(source, ["label", "id"], buffer_bytes=buffer_bytes)
    return np.concatenate([batch.data[-1] for batch in reader.batches(Plan(500, **plan))])


def test_rows_equal_a_per_line_parser(tmp_path, form):
    lines = lines_of(form, 300)
    reader = form.reader(save(tmp_path / "part", lines))
    assert read(reader) == [form.parse(line) for line in lines]
    assert reader.labelled is True
    assert reader.count() is None


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_file_on_three_workers_gives_every_row_once(tmp_path, form, shuffle):
    lines = lines_of(form, 97)
    reader = form.reader(save(tmp_path / "part", lines))
    ranks = [list(reader.batches(Plan(12, rank, 3, shuffle))) for rank in range(3)]
    assert [[batch.rows for batch in rank] for rank in ranks] == [[4] * 8 + [n] for n in (1, 0, 0)]
    rows = [row for rank in ranks for batch in rank for row in unbatch(batch)]
    assert sorted(rows) == sorted(map(form.parse, lines))


@pytest.mark.parametrize("seed", range(12))
def test_order_ignores_world_size_batch_size_and_start(tmp_path, form, seed):
    rng, lines = random.Random(seed), lines_of(form, 60, seed)
    cuts = sorted(rng.choices(range(60), k=rng.randrange(4)))
    for first, last in zip([0, *cuts], [*cuts, 60], strict=True):
        text = rng.choice(["\n", "\r\n", "\n\n"]).join(lines[first:last]).encode()
        (tmp_path / f"{first:02}-{last:02}").write_bytes(rng.choice([text, gzip.compress(text)]))
    reader = form.reader(tmp_path, buffer_bytes=rng.choice([700, 1500, 3000, 50_000]))
    epoch = {"shuffle": seed % 3 > 0, "seed": seed, "epoch": 2}
    order, expected = read(reader, 1000, **epoch), [form.parse(line) for line in lines]
    assert sorted(order) == sorted(expected)
    assert (order != expected) == epoch["shuffle"]

    size, world, start = rng.choice([1, 2, 7, 30]), rng.randint(1, 4), rng.choice([0, 13, 30, 60])
    plans = [Plan(size, rank, world, start=start, **epoch) for rank in range(world)]
    for plan in plans:
        passes = [order[first : first + size] for first in range(start, 60, size)]
        batches = list(reader.batches(plan))
        assert list(map(unbatch, batches)) == [rows[plan.share(len(rows))] for rows in passes]


def test_skipped_rows_and_other_ranks_rows_are_not_parsed(tmp_path, form):
    lines = lines_of(form, 30)
    reader = form.reader(save(tmp_path / "part", [*lines[:20], "bad", *lines[20:]]))
    assert read(reader, start=21) == [form.parse(line) for line in lines[20:]]
    assert len(read(reader, 2, rank=1, world_size=2)) == 15


def test_seed_and_epoch_change_the_order(tmp_path):
    path = numbered(tmp_path / "part", range(100))
    orders = [numbers(path, shuffle=True, seed=s, epoch=e) for s, e in [(0, 0), (0, 1), (1, 0)]]
    assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize("names", [["all"], ["a", "b"], ["a.gz", "b.gz"], ["a", "b.gz"]])
def test_sorted_data_far_larger_than_the_buffer_is_mixed(tmp_path, names):
    for name, part in zip(names, np.split(np.arange(40_000), len(names)), strict=True):
        numbered(tmp_path / name, part)
    order = numbers(tmp_path, 1 << 15, shuffle=True)
    np.testing.assert_array_equal(np.sort(order), np.arange(40_000))
    late = (order[:20_000] >= 20_000).reshape(-1, 500).mean(axis=1)
    assert late.min() > 0.2 and late.max() < 0.8


def test_more_gzipped_files_than_are_open_at_once(tmp_path):
    for part in range(40):
        numbered(tmp_path / f"{part}.gz", range(part * 50, part * 50 + 50))
    np.testing.assert_array_equal(np.sort(numbers(tmp_path, 999, shuffle=True)), np.arange(2000))


SAVED = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "bom": lambda text: BOM + text,
    "blank lines": lambda text: b"\n \t\n" + text.replace(b"\n", b"\n\r\n"),
    "trailing blanks": lambda text: text.replace(b"\n", b" \t \r\n"),
    "no final newline": lambda text: text[:-1],
    "gzip": gzip.compress,
    "joined gzip": lambda text: gzip.compress(text[:99]) + gzip.compress(text[99:]),
}


@pytest.mark.parametrize("saved", SAVED)
def test_how_a_file_is_saved_changes_nothing(tmp_path, form, saved):
    clean = save(tmp_path / "clean", lines_of(form, 20))
    (tmp_path / "other").write_bytes(SAVED[saved](clean.read_bytes()))
    for shuffle in (False, True):
        expected = read(form.reader(clean), shuffle=shuffle)
        assert read(form.reader(tmp_path / "other"), shuffle=shuffle) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b"\n", b"\r"), "line 1: a bare CR"),
        (lambda text: text.decode().encode("utf-16"), "line 1: this is binary or UTF-16"),
        (lambda text: gzip.compress(text)[:-20], "cannot be read: Compressed file ended"),
        (lambda text: text + b"1" * (MAX_LINE_BYTES + 1), "line 21: .* limit of 4 MiB"),
        (lambda text: b"", "no rows"),
        (lambda text: BOM + b"\r\n \n", "no rows"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, form, change, message):
    path = save(tmp_path / "part", lines_of(form, 20))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=f"part.*{message}"):
        read(form.reader(path))


def test_a_file_emptied_between_epochs_is_an_error(tmp_path, form):
    reader = form.reader(save(tmp_path / "part", lines_of(form, 5)))
    save(tmp_path / "part", [])
    with pytest.raises(DataError, match="no rows"):
        read(reader, shuffle=True)


def test_a_file_that_grew_between_epochs_is_read_whole(tmp_path):
    reader = MultiSlot(numbered(tmp_path / "part", range(5)), ["label", "id"], buffer_bytes=999)
    numbered(tmp_path / "part", range(500))
    assert len(read(reader, shuffle=True)) == 500


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_shuffled_bad_line_keeps_its_file_and_number(tmp_path, form, pack):
    lines = lines_of(form, 200)
    save(tmp_path / "a", lines)
    (tmp_path / "b").write_bytes(pack("\r\n".join(["", *lines[:150], "bad", *lines]).encode()))
    with pytest.raises(DataError, match="b, line 152: "):
        read(form.reader(tmp_path, buffer_bytes=5000), shuffle=True)


def test_sources(tmp_path):
    folder = tmp_path / "logs[1]"
    (folder / "day=2").mkdir(parents=True)
    (folder / "_temporary").mkdir()
    names = ["a.txt", "b.gz", "day=2/c.txt", "_SUCCESS", ".a.txt.crc", "_temporary/d"]
    paths = [numbered(folder / name, [number]) for number, name in enumerate(names)]
    (folder / "empty").touch()
    assert numbers(folder).tolist() == [0, 1, 2]
    assert numbers(f"{tmp_path}/*/*").tolist() == [0, 1, 2]
    assert numbers(f"{tmp_path}/**/*.txt").tolist() == [0, 2]
    assert numbers([paths[1], str(paths[0]), paths[3]]).tolist() == [0, 1]
    assert numbers(paths[3]).tolist() == [3]
    with pytest.raises(DataError, match="missing: no such file"):
        numbers([folder, tmp_path / "missing"])
    with pytest.raises(DataError, match="no files"):
        numbers([])


def test_closing_releases_the_thread_and_files(tmp_path):
    reader = MultiSlot(numbered(tmp_path / "a.gz", range(9999)), "label id", buffer_bytes=999)
    threads = set(threading.enumerate())
    batches = reader.batches(Plan(4, shuffle=True))
    next(batches)
    batches.close()
    assert set(threading.enumerate()) <= threads
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("a.gz")]


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        path = save(tmp_path / "part", ["1 1 20" + " 123456789" * 20] * rows)
        reader = MultiSlot(path, ["label", "id"], buffer_bytes=1 << 18)
        tracemalloc.start()
        try:
            assert sum(batch.rows for batch in reader.batches(Plan(64, shuffle=True))) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # compiles the kernels
    assert peak(40_000) < peak(10_000) + 3e6
