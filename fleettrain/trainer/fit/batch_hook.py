"""Letting callbacks replace the batches of a step."""

from typing import Any

from fleettrain.core.gathering import MicroBatch
from fleettrain.data.plan import Batch
from fleettrain.errors import ConfigError
from fleettrain.trainer.run import Run
from fleettrain.utils import tree


def replaced(run: Run, batches: list[Batch]) -> list[Batch]:
    """This rank's `batches`, as `on_batch` leaves them."""
    state, results = run.state, []
    try:
        for index, (data, rows) in enumerate(batches):
            state.batch, state.batch_index, had_rows = data, index, rows in _lengths(data)
            with MicroBatch(state.group, rows, run.engine.apart):
                run.hooks.call("on_batch")
            _check(state.batch, rows if had_rows else None)
            results.append(Batch(state.batch, rows))
    finally:
        state.batch = None
    if not run.engine.apart:  # a rank with fewer batches stays for any `all_gather` in the others'
        with run.hooks.around("around_communication"):
            state.group.count(0)
    return results


def _lengths(batch: Any) -> set[int]:
    return {leaf.shape[0] for leaf in tree.leaves(batch) if len(getattr(leaf, "shape", ()))}


def _check(batch: Any, rows: int | None) -> None:
    if not isinstance(batch, (tuple, list, dict)):
        raise ConfigError(f"state.batch takes a tuple or a dict, not {type(batch).__name__}")
    if rows is not None and rows not in _lengths(batch):
        raise ConfigError(
            f"on_batch has replaced a batch of {rows} rows with one of another size, so the "
            "micro-batches would be weighed wrongly. To drop rows, give them a sample_weight of 0"
        )
