"""The evaluation loop."""

from typing import Any

from fleettrain.core import seeding
from fleettrain.errors import DataError
from fleettrain.metrics.tracker import SHARE_EVERY, MetricTracker
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.run import Run


def evaluate(run: Run, feeder: Feeder, metrics: Any) -> dict[str, float]:
    tracker, rows, more = MetricTracker(metrics, run.state.group, run.objective.loss), 0, 1
    with run.trained_weights(), feeder.feed(run, training=False) as feed:
        seeding.seed_all(seeding.EVALUATION, run.seed, run.state.rank)
        while more:
            seen = passes = 0
            while passes < SHARE_EVERY and (batches := feed.take(1)):
                (batch,), passes = batches, passes + 1
                if batch.rows:
                    with run.hooks.around("around_forward"):
                        outcome = run.objective(batch.data)
                    weight = batch.rows if outcome.weight is None else outcome.weight
                    tracker.add_loss(outcome.loss, weight)
                    tracker.add(outcome, batch.rows)
                    seen += batch.rows
            tracker.share()
            added, more = run.state.group.count(seen, passes == SHARE_EVERY)
            rows += added
    if not rows:
        raise DataError("the evaluation data gave no rows")
    return tracker.results()
