"""Other data is told from the same data, cheaply and without a trace."""

import gzip
import json
import os
import random
import shutil

import numpy as np
import paddle
import pytest
from paddle.io import BatchSampler, DataLoader, IterableDataset, Subset

from fleettrain.data import ImageFolder, ImageList, Ragged, Reader, SlotText
from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.identity import difference, identify
from fleettrain.data.plan import Batch, Plan
from fleettrain.distributed.group import Group
from tests.data.images.pictures import picture, save
from tests.data.samplers import Given
from tests.plain import Rows, RowStream

X, OTHER = np.random.default_rng(0).normal(size=(2, 200, 4)).astype("float32")
Y = np.arange(200) // 100


def identity(data):
    return json.loads(json.dumps(identify(as_reader(data, Group()), Group())))


def differs(first, second):
    return difference(identity(first), identity(second))


class Noisy(Rows):
    def __init__(self, x, draw):
        super().__init__(x, Y)
        self.draw = draw

    def __getitem__(self, row):
        return self.fields[0][row] + self.draw(), Y[row]


class Shuffled(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return ((self.x[row], Y[row]) for row in np.random.default_rng().permutation(200))


class Own(Reader):
    def __init__(self, x):
        self.x = x

    def batches(self, plan):
        yield Batch((self.x[: plan.global_batch_size], np.random.random(3)), 3)


def changed(array, row):
    array = array.copy()
    array[row] += 1
    return array


def fold(rows, **options):
    return DataLoader(Rows(X, Y), batch_sampler=BatchSampler(sampler=Given(rows), **options))


def rarely(rng):
    return lambda: float(rng.random() < 0.02)


OTHER_DATA = {
    "another fold": ((X, Y), (OTHER, Y)),
    "one label": ((X, Y), (X, changed(Y, 77))),
    "one value": ({"x": X}, {"x": changed(X, (77, 2))}),
    "beside large numbers": ((np.c_[X, Y + 2e9],), (np.c_[OTHER, Y + 2e9],)),
    "another order": ((X, Y), (X[::-1], Y[::-1])),
    "strings": ((["a", "b"],), (["a", "c"],)),
    "ragged": (Ragged([1, 2, 3], [1, 2]), Ragged([1, 2, 3], [2, 1])),
    "a dataset": (Rows(X, Y), Rows(X, 1 - Y)),
    "a dataset after arrays": ((X, Y), Rows(OTHER, Y)),
    "an augmented dataset": (Noisy(X, random.random), Noisy(OTHER, random.random)),
    "a subset": (Subset(Rows(X, Y), range(199)), Subset(Rows(X, Y), changed(np.arange(199), 50))),
    "a sampler": (fold([1, 2, 3]), fold([1, 2, 4])),
    "in workers": (DataLoader(Rows(X), num_workers=2), DataLoader(Rows(OTHER))),
    "a stream": (RowStream(X, Y), RowStream(OTHER, Y)),
    "a shuffled stream": (Shuffled(X), Shuffled(OTHER)),
    "a reader": (Own(X), Own(OTHER)),
}
SAME_DATA = {
    "key order": ({"x": X, "y": Y}, {"y": Y, "x": X}),
    "precision and rounding": ((X, Y), (X.astype(float) * (1 + 1e-7), Y.astype("int32"))),
    "as a dataset": ((X, Y), Rows(X, Y)),
    "missing values": ((X * np.nan,), (X * np.nan,)),
    "more augmentation": (Rows(X, Y), Noisy(X, np.random.normal)),
    "paddle's generator": (Noisy(X, lambda: paddle.rand([]).item()), Noisy(X, random.random)),
    "own generators": tuple(Noisy(X, rarely(np.random.default_rng())) for _ in "ab"),
    "fresh generators": (Noisy(X, lambda: np.random.default_rng().random()),) * 2,
    "loader options": (DataLoader(Rows(X), shuffle=True), DataLoader(Rows(X), batch_size=7)),
    "a sampler's order": (fold([1, 2, 3]), fold([3, 1, 2], batch_size=2, drop_last=True)),
    "a stream in workers": (RowStream(X, Y), DataLoader(RowStream(X, Y), num_workers=2)),
    "a shuffled stream": (Shuffled(X), Shuffled(X)),
    "a reader": (Own(X), Own(X)),
}


@pytest.mark.parametrize("name", OTHER_DATA)
def test_other_data_differs(name):
    assert differs(*OTHER_DATA[name]).startswith("it differs in ")


@pytest.mark.parametrize("name", SAME_DATA)
def test_the_same_data_does_not(name):
    assert differs(*SAME_DATA[name]) is None


def test_a_count_is_named_and_nothing_to_compare_is_no_difference():
    assert differs((X,), (X[:90],)) == "it has 90 rows, not 200"
    assert difference({}, identity((X,))) is None


def test_large_data_is_only_sampled():
    reads = []

    class Large(paddle.io.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, row):
            reads.append(row)
            return row

    identity(Large())
    assert len(reads) <= 64 and max(reads) == 10**9 - 1
    terabyte = np.broadcast_to(np.float32(1), (2**30, 256))
    assert differs((terabyte,), (np.broadcast_to(np.float32(2), terabyte.shape),))


def test_generators_and_attributes_are_left_as_they_were():
    class Stateful(Rows):
        epoch, rng = 5, np.random.default_rng(1)

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, row):
            return self.epoch + row, self.rng.random() + random.random() + np.random.random()

    dataset = Stateful(X)
    random.seed(1), np.random.seed(1)
    before = identity(dataset)
    assert dataset[0] == (5, sum(rng(1).random() for rng in GENERATORS))
    dataset.set_epoch(9)
    assert difference(before, identity(dataset)) is None


GENERATORS = np.random.default_rng, random.Random, np.random.RandomState


@pytest.mark.parametrize("source", ["generator", "list", "cursor", "helper", "variable"])
def test_a_stream_that_can_be_read_once_loses_no_row(source):
    numbers, pending, at = iter(range(100)), list(range(99, -1, -1)), -1

    class Generated(IterableDataset):
        def __iter__(self):
            return numbers

    class Popped(IterableDataset):
        def __iter__(self):
            while pending:
                yield pending.pop()

    class Cursor(IterableDataset):
        at = 0

        def __iter__(self):
            while self.at < 100:
                self.at += 1
                yield self.at - 1

    class Client:
        at = -1

        def fetch(self):
            self.at += 1
            return self.at

    class Helped(IterableDataset):
        client = Client()

        def __iter__(self):
            return iter(self.client.fetch, 100)

    class Counted(IterableDataset):
        def __iter__(self):
            nonlocal at
            while (at := at + 1) < 100:
                yield at

    kinds = {"generator": Generated, "list": Popped, "cursor": Cursor, "helper": Helped}
    stream = kinds.get(source, Counted)()
    identity(stream)
    assert list(iter(stream)) == list(range(100))


def test_a_file_that_opens_lazily_is_opened_by_each_worker():
    opened = {}

    class Lazy(Rows):
        def __getitem__(self, row):
            return opened.setdefault("by", os.getpid()) == os.getpid()

    reader = as_reader(DataLoader(Lazy(Y[:4]), num_workers=2), Group())
    identify(reader, Group())
    assert all(batch.data[0].numpy().all() for batch in reader.batches(Plan(2)))


@pytest.mark.parametrize("lines", [20, 100_000])
def test_text_files_go_by_their_contents(tmp_path, lines):
    def day(number, name, write=lambda text: text, **options):
        text = "".join(f"click:{n % 2} buy:0 user:{number}{n}\n" for n in range(lines))
        (tmp_path / name).write_bytes(write(text.encode()))
        return identity(SlotText(tmp_path / name, ["user"], **options))

    assert difference(day(1, "today"), day(1, "renamed")) is None
    assert difference(day(1, "today"), day(2, "today")) == "it differs in the contents of the files"
    assert difference(day(1, "today"), day(1, "today", label="buy"))
    packed = day(1, "a.gz", lambda text: gzip.compress(text, 1, mtime=1))
    assert difference(packed, day(1, "b.gz", lambda text: gzip.compress(text, 2, mtime=2))) is None
    assert difference(packed, day(2, "a.gz", lambda text: gzip.compress(text, 1, mtime=1)))


def test_images_go_by_their_contents_and_labels(tmp_path):
    for seed, name in enumerate(["cat/a", "cat/b", "dog/a"]):
        save(tmp_path / f"here/{name}.bmp", picture(16, 16, seed), "BMP")
    saved = identity(ImageFolder(tmp_path / "here"))
    there = shutil.move(tmp_path / "here", tmp_path / "there")
    (there / "cat/a.bmp").rename(there / "cat/z.bmp")
    assert difference(saved, identity(ImageFolder(there, size=8, flip=False))) is None
    assert difference(saved, identity(ImageFolder(there, classes=["dog", "cat"])))
    save(there / "dog/a.bmp", picture(16, 16, 9), "BMP")
    assert difference(saved, identity(ImageFolder(there))) == "it differs in the images"
    (there / "one").write_text("cat/b.bmp 0\ndog/a.bmp 1")
    (there / "two").write_text("cat/z.bmp 0\ndog/a.bmp 1")
    assert differs(ImageList(there / "one"), ImageList(there / "two"))
