"""The rows that a DataLoader's sampler asks for."""

from copy import deepcopy
from typing import Any

import numpy as np
from paddle.io import BatchSampler, Dataset, DistributedBatchSampler, RandomSampler, SequenceSampler

from fleettrain.core import seeding
from fleettrain.data.plan import Plan
from fleettrain.data.reach import reachable
from fleettrain.errors import DataError

Batches = list[list[int]]


def plain_shuffle(batch_sampler: Any, rows: int) -> bool | None:
    """Whether one of Paddle's samplers of every row shuffles. None for any other sampler."""
    if getattr(type(batch_sampler), "__iter__", None) is DistributedBatchSampler.__iter__:
        return bool(batch_sampler.shuffle)
    if type(batch_sampler) is BatchSampler:
        sampler = batch_sampler.sampler
        if type(sampler) is SequenceSampler and len(sampler) == rows:
            return False
        if type(sampler) is RandomSampler and len(sampler) == rows and not sampler.replacement:
            return True if sampler.generator is None else None
    return None


def _layers(batch_sampler: Any) -> tuple[Any, Any]:
    return batch_sampler, getattr(batch_sampler, "sampler", None)


def draw(batch_sampler: Any, plan: Plan) -> Batches:
    """Run a sampler of the script's own, under a seed that all ranks share."""
    plan.seed_globals(seeding.ORDER)
    for sampler in _layers(batch_sampler):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(plan.epoch)
    if type(batch_sampler) is BatchSampler and not plan.training:  # which drops no rows
        return [list(map(int, batch_sampler.sampler))]
    return [list(map(int, batch)) for batch in batch_sampler]


def flat(batches: Batches) -> np.ndarray:
    return np.array([row for batch in batches for row in batch], np.int64)


def trial_orders(batch_sampler: Any, dataset: Any) -> list[np.ndarray]:
    """Some epochs' orders, from a copy. There are none for a sampler that cannot be copied."""
    shared = [value for value in reachable(batch_sampler) if isinstance(value, Dataset)]
    shared += [dataset, *(value for value in reachable(dataset) if hasattr(value, "shape"))]
    try:
        sampler = deepcopy(batch_sampler, {id(value): value for value in shared})
    except Exception:  # it holds a generator or a file
        return []
    with seeding.generators_kept():
        return [flat(draw(sampler, Plan(1, seed=seed))) for seed in range(3)]


def same_rows(orders: list[np.ndarray]) -> bool:
    """Whether the orders hold the same rows, equally often."""
    return all(np.array_equal(np.sort(order), np.sort(orders[0])) for order in orders[1:])


def check_shares(batch_sampler: Any, orders: list[np.ndarray], padding: int) -> None:
    """Refuse an overlap of the ranks' rows that neither `padding` nor replacement explains."""
    total = sum(map(len, orders))
    repeats = total - len(np.unique(np.concatenate(orders)))
    replaces = any(len(np.unique(order)) < len(order) for order in orders)
    stated = any(getattr(sampler, "sharded", False) for sampler in _layers(batch_sampler))
    if repeats > max(min(padding, total // 8), len(orders) - 1) and not (replaces or stated):
        raise DataError(
            f"the loader's sampler gives each rank other rows, of which {repeats} would be read "
            "twice. Seed the split or the sampler alike on every rank. If the overlap is meant, "
            "give the sampler the attribute sharded=True."
        )
