"""The evaluation loop."""

import time
from contextlib import ExitStack
from itertools import islice
from typing import Any

from fleettrain.core import seeding
from fleettrain.errors import DataError
from fleettrain.metrics.tracker import SHARE_EVERY, MetricTracker
from fleettrain.trainer.feed import Feed, Feeder
from fleettrain.trainer.run import Run

_ROUND_SECONDS = 0.25  # ranks meet about this often, so that a request need not wait for the end


def evaluate(run: Run, feeder: Feeder, entry: dict[str, Any] | None = None) -> dict[str, Any]:
    """The loss and the metrics. To validate, `fit` passes the epoch's `entry` to add them to."""
    state, tracker = run.state, run.new_tracker()
    rows, size, more = 0, 1, 1
    with ExitStack() as weights, feeder.feed(run, training=False) as feed:
        weights.enter_context(run.trained_weights())
        seeding.seed_all(seeding.EVALUATION, run.seed, state.rank)
        while more:
            began = time.monotonic()
            batches, seen = _round(run, feed, tracker, size)
            slow = time.monotonic() - began > _ROUND_SECONDS
            asks = entry is not None and bool(run.requested)
            added, more, late, asked = state.group.count(seen, batches == size, slow, asks)
            rows, size = rows + added, max(size // 2, 1) if late else min(2 * size, SHARE_EVERY)
            if asked:
                weights.close()  # a boundary has the weights that training goes on with
                names = state.group.gather(sorted(run.take_requests()))
                run.show_requests(frozenset().union(*names))
                weights.enter_context(run.trained_weights())
        if not rows:
            raise DataError("the evaluation data gave no rows")
        results: dict[str, Any] = tracker.results()
        if entry is not None:
            entry.update({f"val_{name}": value for name, value in results.items()})
        before, run.results = run.results, results if entry is None else entry
        try:
            run.hooks.call("on_eval_end")
        finally:
            run.results = before
    return results


def _round(run: Run, feed: Feed, tracker: MetricTracker, size: int) -> tuple[int, int]:
    """Evaluate up to `size` batches. Returns how many there were, and their rows."""
    batches = rows = 0
    for (batch,) in islice(iter(lambda: feed.take(1), []), size):
        batches, rows = batches + 1, rows + batch.rows
        if batch.rows:
            with run.hooks.around("around_forward"):
                output = run.objective(batch.data)
            tracker.add_loss(output.loss, batch.rows if output.weight is None else output.weight)
            tracker.add(output, batch.rows)
    tracker.share()
    return batches, rows
