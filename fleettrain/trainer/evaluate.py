"""The evaluation loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from fleettrain.core import seeding
from fleettrain.errors import DataError
from fleettrain.metrics.tracker import SHARE_EVERY, MetricTracker
from fleettrain.trainer.feed import Feed
from fleettrain.trainer.run import Run
from fleettrain.trainer.validation import Evaluation
from fleettrain.utils.patching import patched

_ROUND_SECONDS = 0.25  # ranks meet about this often, so that a request need not wait for the end


def evaluate(
    run: Run, sets: Sequence[Evaluation], entry: dict[str, Any], validating: bool = False
) -> None:
    """Add the loss and the metrics of each set to `entry`. `fit` is `validating`; a hook is not."""
    with ExitStack() as weights:
        weights.enter_context(run.trained_weights())

        def heed_requests() -> None:
            weights.close()  # a boundary has the weights that training goes on with
            names = run.state.group.gather(sorted(run.take_requests()))
            run.show_requests(frozenset().union(*names))
            weights.enter_context(run.trained_weights())

        for each in sets:
            results = _results(run, each, heed_requests if validating else None)
            entry.update({each.prefix + name: value for name, value in results.items()})
        # Hooks are not told of an evaluation that one of them has asked for.
        if validating or (run.snapshots is None and run.results is None):
            with patched(run, "results", entry):
                run.tell_results("on_eval_end", "val_" if validating else "")


def _results(run: Run, each: Evaluation, heed_requests: Callable[[], None] | None) -> Any:
    state, tracker = run.state, run.new_tracker(each.metrics, training=False)
    rows, size, more, losses = 0, 1, 1, int(not run.objective.has_validation_step)
    has_metrics = run.objective.has_metrics if each.metrics is None else bool(each.metrics)
    with (
        each.feeder.feed(run, training=False) as feed,
        patched(run.objective, "has_metrics", has_metrics),
        patched(run, "log_to", tracker.scalars.log),
    ):
        seeding.seed_all(seeding.EVALUATION, run.seed, state.rank)
        while more:
            began = time.monotonic()
            batches, seen, has_loss = _round(run, feed, tracker, size)
            slow = time.monotonic() - began > _ROUND_SECONDS
            asks = heed_requests is not None and bool(run.requested)
            added, more, late, asked = state.group.count(seen, batches == size, slow, asks)
            losses += has_loss
            rows, size = rows + added, max(size // 2, 1) if late else min(2 * size, SHARE_EVERY)
            if asked and heed_requests:
                heed_requests()
    if not rows:
        raise DataError(
            "the evaluation data gave no rows. "
            "Check its path and any filter; a stream must start anew each time"
        )
    if run.objective.has_validation_step:
        (losses,) = state.group.count(losses)
    return {name: value for name, value in tracker.results().items() if losses or name != "loss"}


def _round(run: Run, feed: Feed, tracker: MetricTracker, size: int) -> tuple[int, int, bool]:
    """Evaluate up to `size` batches. Returns their number, their rows, and if any had a loss."""
    batches, rows, has_loss = 0, 0, False
    for (batch,) in islice(iter(lambda: feed.take(1), []), size):
        batches, rows = batches + 1, rows + batch.rows
        if batch.rows:
            run.engine.prefetch(batch.data)
            with run.hooks.around("around_forward"):
                outputs = run.objective.evaluate(*batch)
            for output in outputs:
                if output.loss is not None:
                    has_loss, weight = True, batch.rows if output.weight is None else output.weight
                    tracker.add_loss(output.loss, weight)
                tracker.add(output, batch.rows, batch.data)
    tracker.share()
    return batches, rows, has_loss
