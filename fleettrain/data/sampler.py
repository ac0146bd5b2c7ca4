"""Which rows of indexable data each rank reads."""

from collections.abc import Iterator

import numpy as np
from paddle.io import DistributedBatchSampler

from fleettrain.data.plan import Plan


class ShardSampler(DistributedBatchSampler):
    """A `DistributedBatchSampler` that is seeded, can start mid-epoch and never pads.

    It yields this rank's row numbers for every batch, so a share may be empty. `order` replaces
    the plan's own order of the rows.
    """

    def __init__(self, rows: int, plan: Plan, order: np.ndarray | None = None) -> None:
        super().__init__(range(rows), plan.global_batch_size, plan.world_size, plan.rank)
        if order is None:
            order = plan.rng().permutation(rows) if plan.shuffle else np.arange(rows)
        self.order = order
        self.plan = plan
        self.starts = range(plan.start, len(order), plan.global_batch_size)

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in self.starts:
            rows = self.order[start : start + self.plan.global_batch_size]
            yield rows[self.plan.share(len(rows))]

    def __len__(self) -> int:
        return len(self.starts)
