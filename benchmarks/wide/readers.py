"""Each reader of files against a per-row Python one, and the time for ten times the rows."""

import argparse
import random
import statistics

import numpy as np
import paddle
from paddle import nn

from benchmarks.click_text import FORMATS, python_batches
from benchmarks.jpeg_loading import SIZE, paddle_loader, photo_list
from benchmarks.wide.work import KINDS, Work, conv_net, dense_net, seconds
from fleettrain import Trainer
from fleettrain.data import ImageList
from fleettrain.models import MultiSlotCTR

BATCH, DIM, HIDDEN, BUCKETS = 96, 5, 33, 1 << 20


def click_log(folder, kind, rows):
    """A file, and its numbers of slots and dense features."""
    path, rng = folder / f"{kind}{rows}", random.Random(0)
    path.write_text("".join(FORMATS[kind][0](rng) + "\n" for _ in range(1000)) * (rows // 1000))
    return path, (26, 13) if kind in ("Criteo", "slot text") else (100, 0)


def photos(folder, rows):
    return photo_list(argparse.Namespace(photos=None, scratch=folder), rows)


def our_ctr(shape):
    return MultiSlotCTR(*shape, embedding_dim=DIM, hidden=[HIDDEN])


class HashedCTR(nn.Layer):
    """The same network on one hashed table. A last id of 0 closes the segments."""

    def __init__(self, slots, dense):
        super().__init__()
        self.table, self.dense = nn.Embedding(BUCKETS, DIM, sparse=True), dense
        layers = nn.Linear(slots * DIM + dense, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        self.deep = nn.Sequential(*layers)

    def forward(self, dense, ids, segments):
        pooled = paddle.geometric.segment_sum(self.table(ids), segments)[:-1]
        pooled = pooled.reshape([len(dense), -1])
        return self.deep(paddle.concat([pooled, dense], 1) if self.dense else pooled)


class Clicks(paddle.io.IterableDataset):
    def __init__(self, path, kind):
        self.path, self.parse = path, FORMATS[kind][1]

    def __iter__(self):
        for dense, ids, lengths, labels in python_batches(self.path, self.parse, BATCH):
            lengths = lengths.reshape(-1) if lengths.size else np.ones(len(ids), np.int64)
            segments = np.repeat(np.arange(len(lengths) + 1), [*lengths, 1])
            ids = np.append((ids % np.uint64(BUCKETS)).astype(np.int64), 0)
            labels = labels.astype(np.float32)[:, None]
            yield dense if dense.size else labels, ids, segments, labels


def their_ctr(shape):
    net, spec = HashedCTR(*shape), paddle.static.InputSpec
    inputs = [spec([None, None], name="dense"), spec([None], "int64", "ids")]
    model = paddle.Model(
        net, [*inputs, spec([None], "int64", "segments")], spec([None, 1], name="y")
    )
    adam = paddle.optimizer.Adam(parameters=net.parameters(), lazy_mode=True)
    model.prepare(adam, nn.BCEWithLogitsLoss())
    return model


def cases(folder):
    pairs = {}
    for kind, (_, _, reader) in FORMATS.items():
        path, shape = click_log(folder, kind, 2000)
        loader = paddle.io.DataLoader(Clicks(path, kind), batch_size=None)
        pairs[kind] = Trainer(our_ctr(shape)), reader(path), their_ctr(shape), loader
    path, peer = photos(folder, 192), Work(conv_net, [3, SIZE, SIZE], 0, 0).peer()
    pairs["ImageList"] = Trainer(conv_net()), ImageList(path), peer, paddle_loader(path, BATCH, 2)
    for kind, (ours, data, theirs, loader) in pairs.items():
        for call in ("fit", "evaluate", "predict"):
            yield (
                f"{call}, {kind}",
                lambda: getattr(ours, call)(data, batch_size=BATCH),
                lambda: getattr(theirs, call)(loader, verbose=0),
            )


def growth(folder, repeats):
    """Yield how much longer `fit`, `evaluate` and `predict` take on ten times the rows."""

    def arrays(kind, rows):
        work = Work(lambda: dense_net(11, 19), [11], rows, BATCH)
        return work.build, KINDS[kind](*work.arrays(), BATCH)

    def text(kind, rows):
        path, shape = click_log(folder, kind, rows)
        return (lambda: our_ctr(shape)), FORMATS[kind][2](path)

    def images(kind, rows):
        return conv_net, ImageList(photos(folder, rows // 50), size=41)

    def calls(build, data):
        trainer = Trainer(build())
        trainer.fit(data, batch_size=BATCH)
        trainer.evaluate(data, BATCH)
        trainer.predict(data, BATCH)

    for make, kinds in ((arrays, KINDS), (text, FORMATS), (images, ["ImageList"])):
        for kind in kinds:
            jobs = [make(kind, rows) for rows in (5000, 50_000)]
            times = seconds([lambda job=job: calls(*job) for job in jobs], repeats)
            small, large = map(statistics.median, times)
            yield kind, large / small
