"""A `paddle.io.Dataset`."""

from collections.abc import Generator, Sequence
from typing import Any

from fleettrain.core import seeding
from fleettrain.data.adapters.collate import collated
from fleettrain.data.plan import Batch, Plan, Reader
from fleettrain.data.sampler import ShardSampler


class RowFetcher:
    """Reads rows so that their random augmentation depends only on the seed, epoch and row."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._draws = False
        self._untouched: tuple[float, ...] = ()

    def fetch(self, rows: Sequence[int], plan: Plan) -> list[Any]:
        # Seeding costs more than reading a plain row, so it starts only when a row draws a number.
        if not self._untouched:
            seeding.seed_all(seeding.ROW)
            self._untouched = seeding.next_draws()
        if not self._draws:
            seeding.seed_all(seeding.ROW)
            items = [self._dataset[row] for row in rows]
            if seeding.next_draws() == self._untouched:
                return items
            self._draws = True
        items = []
        for row in rows:
            seeding.seed_all(seeding.ROW, plan.seed, plan.epoch, row)
            items.append(self._dataset[row])
        return items


class Indexed(Reader):
    def __init__(self, dataset: Any) -> None:
        self._length = len(dataset)
        self._fetcher = RowFetcher(dataset)

    def count(self) -> int:
        return self._length

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        for rows in ShardSampler(self._length, plan):
            yield collated(self._fetcher.fetch(rows.tolist(), plan), None)
