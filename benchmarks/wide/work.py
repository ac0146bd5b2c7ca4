"""The models and data that the wide comparison uses, and how it times and reports a case."""

import contextlib
import io
import itertools
import statistics
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn

from benchmarks import peers
from tests.plain import Rows, RowStream

CLASSES = 37


def conv_net():
    units = [(nn.Conv2D(a, b, 3, 2), nn.BatchNorm2D(b), nn.ReLU()) for a, b in ((3, 24), (24, 40))]
    head = nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(40, CLASSES)
    return nn.Sequential(*(nn.Sequential(*unit) for unit in units), *head)


def dense_net(*sizes):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(*p), nn.Tanh()) for p in itertools.pairwise([*sizes, CLASSES]))
    )


class Work(NamedTuple):
    build: object
    shape: list  # of a row
    rows: int
    size: int  # of a batch

    def arrays(self):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.rows, *self.shape), np.float32)
        return x, rng.integers(0, CLASSES, (self.rows, 1))

    def peer(self, net=None):
        net = net or self.build()
        model = paddle.Model(
            net,
            paddle.static.InputSpec([None, *self.shape], name="x"),
            paddle.static.InputSpec([None, 1], "int64", "y"),
        )
        adam = paddle.optimizer.Adam(parameters=net.parameters())
        model.prepare(adam, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        return model


WORK = {
    "tiny": Work(lambda: dense_net(11, 19), [11], 700, 7),
    "images": Work(conv_net, [3, 41, 29], 500, 50),
    "large": Work(lambda: dense_net(1500, 2300, 900), [1500], 900, 300),
}
KINDS = {
    "arrays": lambda x, y, size: (x, y),
    "Dataset": lambda x, y, size: Rows(x, y),
    "IterableDataset": lambda x, y, size: RowStream(x, y),
    "DataLoader": lambda x, y, size: paddle.io.DataLoader(Rows(x, y), batch_size=size),
    "DataLoader, 2 workers": lambda x, y, size: paddle.io.DataLoader(
        Rows(x, y), batch_size=size, num_workers=2
    ),
}


def seconds(works, repeats):
    """The times of each work, taken in turn and with their output hidden."""
    hidden = io.StringIO()
    with contextlib.redirect_stdout(hidden), contextlib.redirect_stderr(hidden):
        rounds = [[peers.timed(work)[0] for work in works] for _ in range(repeats)]
    return list(zip(*rounds, strict=True))


class Result(NamedTuple):
    name: str
    ours: tuple  # the seconds of each repeat
    theirs: tuple

    @property
    def ratio(self):
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def verdict(self):
        """The sides are level where their ranges overlap."""
        if min(self.ours) > max(self.theirs):
            return "SLOWER"
        return "level" if max(self.ours) > min(self.theirs) else ""

    def __str__(self):
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        times = f"{ours:8.4f} s, peer {theirs:8.4f} s"
        return f"{self.name:36} {times} {self.ratio:6.2f}x  {self.verdict}"
