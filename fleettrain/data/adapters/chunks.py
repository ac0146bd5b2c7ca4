"""A stream in chunks of rows, read here or by a loader's workers, with each row once."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, count, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.io import DataLoader, IterableDataset

from fleettrain.core import seeding
from fleettrain.data.adapters.overlap import RowSample, overlap
from fleettrain.data.adapters.workers import in_workers
from fleettrain.data.digests import checksum
from fleettrain.data.plan import Plan

_CHUNK = 64  # rows read under one seed

_SPLIT = "split it by paddle.io.get_worker_info()"
_UNEXPLAINED = (
    "the loader's workers read different rows from a stream that never asks which worker it is "
    "in. If each reads all rows, with a random generator of its own, give the stream the attribute "
    "sharded=False. If each reads other rows, give it sharded=True."
)
_PARTED = (
    "the loader's workers began with the same rows of the stream, and then parted. If each reads "
    "all rows, with a random generator of its own, give the stream the attribute sharded=False. "
    f"If each reads a share, {_SPLIT} and give it sharded=True."
)
_REPEATED = (
    f"the loader's workers read the same rows of the stream in other orders. Either {_SPLIT}, or "
    "seed it alike in all workers, or give it the attribute sharded=False if no rank splits it."
)
_NOT_WHOLE = (
    "the stream says sharded=False, but the loader's workers read different rows from it. Take "
    "that attribute away if it splits itself over the workers, or else seed it alike in all."
)


def chunks(dataset: Iterable[Any], plan: Plan) -> Generator[list[Any], None, None]:
    """The stream in chunks, with randomness that is the same in every process that reads it."""
    plan.seed_globals(seeding.ORDER)
    rows = iter(dataset)
    for index in count():
        plan.seed_globals(seeding.ORDER, index)
        chunk = list(islice(rows, _CHUNK))
        yield chunk
        if len(chunk) < _CHUNK:
            return


class _Chunk(NamedTuple):
    number: int
    worker: int
    asked: frozenset[str]  # the fields of `get_worker_info()` that the stream has read
    checksums: list[int]
    rows: list[Any]


@dataclass
class _InWorker(IterableDataset):
    dataset: Iterable[Any]
    plan: Plan

    def __iter__(self) -> Iterator[_Chunk]:
        info = vars(paddle.io.get_worker_info())  # `vars` does not count as asking
        for number, rows in enumerate(chunks(self.dataset, self.plan)):
            asked = frozenset(info["asked"])
            yield _Chunk(number, info["id"], asked, list(map(checksum, rows)), rows)


class WorkerChunks:
    """One epoch from a loader's workers: from all if the stream splits itself, or else from one."""

    def __init__(self, loader: DataLoader, plan: Plan) -> None:
        self._loader, self._plan = loader, plan
        self._stated = getattr(loader.dataset, "sharded", None)
        self._samples: defaultdict[int, RowSample] = defaultdict(RowSample)
        self._split, self._fault = False, ""

    def fault(self) -> str:
        """Why the rows so far have not come once each, or an empty string."""
        tables = [sample.table() for sample in self._samples.values()]
        return self._fault or (_REPEATED if self._split and tables and overlap(tables) else "")

    def read(self) -> Generator[list[Any], None, None]:
        """The chunks, which end early where the workers are at odds."""
        source = _InWorker(self._loader.dataset, self._plan)
        with closing(in_workers(source, self._loader, share=False)) as items:
            heads = list(islice(items, self._loader.num_workers))
            asked: set[str] = set().union(*(head.asked for head in heads))
            self._split = self._splits(_equal(heads), asked)
            # Paddle takes the workers in turn, so chunks of one number come together.
            for _, group in groupby(chain(heads, items), lambda chunk: chunk.number):
                turn = list(group)
                if not self._split and self._stated is not False and not _equal(turn):
                    self._fault = self._fault or _PARTED
                if self._fault:
                    return
                for chunk in turn:
                    self._samples[chunk.worker].add(chunk.checksums)
                    if self._split or chunk.worker == 0:
                        yield chunk.rows
        first, *others = (sample.table() for sample in self._samples.values())
        if "id" in asked and not self._split and not all(np.array_equal(first, t) for t in others):
            self._fault = _NOT_WHOLE

    def _splits(self, equal: bool, asked: set[str]) -> bool:
        """Whether the workers read shares, given if their first chunks are `equal`."""
        if equal:
            return bool(self._stated) and "num_workers" in asked
        if self._stated is None and not asked:
            self._fault = _UNEXPLAINED
        return self._stated is not False or "num_workers" in asked


def _equal(turn: list[_Chunk]) -> bool:
    return all(chunk.checksums == turn[0].checksums for chunk in turn)
