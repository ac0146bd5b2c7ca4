"""A `paddle.io.Dataset`, or anything else with a length and rows by number."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from fleettrain.core import seeding
from fleettrain.data.adapters.collate import collated
from fleettrain.data.adapters.contents import held, set_epoch
from fleettrain.data.digests import spread
from fleettrain.data.plan import Batch, Plan, Reader
from fleettrain.data.probing import PROBED_ROWS, steady_fields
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
            plan.seed_globals(seeding.ROW, row)
            items.append(self._dataset[row])
        return items


def dataset_fingerprint(dataset: Any) -> dict[str, Any]:
    """Signatures of some rows from all over `dataset`, apart from their augmentation."""

    def read() -> list[Any]:
        set_epoch(dataset, 0)
        return [dataset[row] for row in spread(len(dataset), PROBED_ROWS).tolist()]

    fields = steady_fields(dataset, read)
    return {**fields, **held(dataset, everything=not fields or None in fields.values())}


class Indexed(Reader):
    """A dataset that is read row by row, in this process. Each row goes through `convert`."""

    def __init__(self, dataset: Any, convert: Callable[[Any], Any] | None = None) -> None:
        self._dataset, self._length, self._convert = dataset, len(dataset), convert
        self._fetcher = RowFetcher(dataset)

    def count(self) -> int:
        return self._length

    def fingerprint(self) -> dict[str, Any]:
        return dataset_fingerprint(self._dataset)

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        set_epoch(self._dataset, plan.epoch)
        for rows in ShardSampler(self._length, plan):
            yield self._batch(rows.tolist(), plan)

    def _batch(self, rows: list[int], plan: Plan) -> Batch:
        items = self._fetcher.fetch(rows, plan)
        return collated(list(map(self._convert, items)) if self._convert else items, None)
