"""An `IterableDataset`, alone or in a DataLoader."""

import zlib
from array import array
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any

from paddle.io import DataLoader

from fleettrain.core import seeding
from fleettrain.data import reach
from fleettrain.data.adapters.chunks import WorkerChunks, chunks
from fleettrain.data.adapters.collate import collated, ready_made
from fleettrain.data.adapters.contents import held, set_epoch
from fleettrain.data.adapters.overlap import RowSample, overlap
from fleettrain.data.adapters.workers import call_like
from fleettrain.data.digests import checksum
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.probing import PROBED_ROWS, steady_fields
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError

_WAYS_OUT = (
    "If each rank reads its own share, give the stream the attribute sharded=True. If each reads "
    "all rows (sharded=False), they need one order and the same values: seed the stream's own "
    "generator alike on every rank, or draw from random or np.random, which the Trainer seeds."
)
_UNREPEATABLE = f"the ranks read different rows from the stream, perhaps by chance. {_WAYS_OUT}"
_PARTED = f"the ranks should read the same rows from the stream, but do not. {_WAYS_OUT}"
_REPEATED = f"several ranks have read the same rows of the stream, in other orders. {_WAYS_OUT}"


class Stream(Reader):
    """Gives each row once per epoch, whether or not the stream splits itself.

    Unless the stream's attribute `sharded` tells, ranks compare their first rows. If those are
    equal, each reads the whole stream, and we split it. If not, it has split itself. Ranks meet
    again only in `check_epoch`, where all that they have read must bear this out.
    """

    def __init__(self, dataset: Any, group: Group, loader: DataLoader | None = None) -> None:
        self._dataset, self._group, self._loader = dataset, group, loader
        self.batch_size = loader.batch_size if loader is not None else None
        self._stated = getattr(dataset, "sharded", None)
        self._workers: WorkerChunks | None = None
        self._repeatable = self._sharded = False
        self._sample, self._trail = RowSample(), array("I", [0])

    def fingerprint(self) -> dict[str, Any]:
        dataset = self._dataset

        def read() -> list[Any]:
            set_epoch(dataset, 0)
            return list(islice(dataset, PROBED_ROWS))

        if reach.one_shot(dataset):
            return {"one_shot": True, **held(dataset, everything=True)}
        fields = call_like(self._loader, lambda: steady_fields(dataset, read))
        found = {f"{name} of the first rows": value for name, value in fields.items()}
        return {**found, **held(dataset, everything=not fields or None in fields.values())}

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        set_epoch(self._dataset, plan.epoch)  # before any workers copy it
        self._sample, self._trail = RowSample(), array("I", [0])
        with ExitStack() as stack:
            rows = chain.from_iterable(self._open(plan, stack))
            yield from self._cut(rows, plan, self._sharded)
        if self._group.size == 1:
            self.check_epoch()

    def check_epoch(self) -> None:
        sample = self._sample.table() if self._sharded else None
        lengths, samples = zip(*self._gather((len(self._trail), sample)), strict=True)
        if self._group.size == 1 or self._stated:
            return
        if self._sharded and overlap(samples):
            raise DataError(_REPEATED)
        # Ranks that stop early may have read on to different places.
        if not self._sharded and len(set(self._gather(self._trail[min(lengths) - 1]))) > 1:
            raise DataError(_PARTED)

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's value, or else on every rank the fault of any rank's workers."""
        ranks = self._group.gather((self._workers.fault() if self._workers else "", value))
        for fault, _ in ranks:
            if fault:
                raise DataError(fault)
        return [value for _, value in ranks]

    def _open(self, plan: Plan, stack: ExitStack) -> Iterator[list[Any]]:
        """The chunks that this rank reads. Settles whether they are its share."""
        self._sharded = bool(self._stated)
        if self._stated or self._group.size == 1:
            return stack.enter_context(closing(self._read(plan)))
        restore, draws = reach.restorer(self._dataset), reach.next_draws(self._dataset)
        source = stack.enter_context(closing(self._read(plan)))
        first = next(source, [])
        self._sharded = len(set(self._gather(start := checksum(first)))) > 1
        if self._sharded and self._stated is not None:
            raise DataError(_PARTED)
        if self._sharded and not self._repeatable:
            # The ranks differ by design and not by chance only if each can repeat its rows, and
            # the stream's own generators were seeded alike.
            source.close()
            restore()
            source = stack.enter_context(closing(self._read(plan)))
            first = next(source, [])
            ranks = self._gather((checksum(first) == start, draws))
            self._repeatable = all(tuple(rank) == (True, draws) for rank in ranks)
            if not self._repeatable:
                raise DataError(_UNREPEATABLE)
        return self._noted(chain([first], source))

    def _read(self, plan: Plan) -> Generator[list[Any], None, None]:
        if self._loader is None or not self._loader.num_workers:
            return chunks(self._dataset, plan)
        self._workers = WorkerChunks(self._loader, plan)
        return self._workers.read()

    def _noted(self, source: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for rows in source:
            if self._sharded:
                self._sample.add(map(checksum, rows))
            else:
                self._trail.append(zlib.crc32(b"%d" % checksum(rows), self._trail[-1]))
            yield rows
        self._trail.append(zlib.crc32(b"end", self._trail[-1]))

    def _cut(self, rows: Iterator[Any], plan: Plan, sharded: bool) -> Iterator[Batch]:
        loader = self._loader
        collate = loader.collate_fn if loader is not None else None
        batched = loader is not None and loader.batch_size is None
        drops = loader is not None and loader.drop_last and plan.training
        whole = plan.world_size if batched else plan.global_batch_size
        own = plan.share(whole)
        size = max(own.stop - own.start, 1) if sharded else whole
        done = plan.start // plan.global_batch_size
        rows = islice(rows, done * size if sharded or batched else plan.start, None)
        while (taken := list(islice(rows, size))) and not (drops and len(taken) < size):
            taken = taken if sharded else taken[plan.share(len(taken))]
            if collate:
                plan.seed_globals(seeding.ROW, done, plan.rank)
            done += 1
            if batched:
                yield ready_made(taken[0], collate) if taken else EMPTY
            else:
                yield collated(taken, collate)
