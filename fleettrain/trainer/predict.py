"""The prediction loop."""

from itertools import zip_longest
from typing import Any

from fleettrain.core import seeding
from fleettrain.core.batch import layout_of
from fleettrain.core.roles import Roles, as_dict
from fleettrain.errors import DataError
from fleettrain.trainer import outputs
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.join import Part, is_unclear, join
from fleettrain.trainer.run import Run


def predict(run: Run, feeder: Feeder) -> Any:
    """The model's output for every row, in the reader's order, on every rank."""
    fields, group = run.objective.fields, run.state.group
    # A rank that has had no rows has not seen which fields are labels.
    fields.adopt(next(filter(None, group.gather(fields.record())), {}))
    own: list[Part] = []
    known: dict[Any, Roles] = {}
    with run.trained_weights(), feeder.feed(run, training=False) as feed:
        seeding.seed_all(seeding.EVALUATION, run.seed, run.state.rank)
        batches, last = feed.take(1), None
        while batches:
            (data, rows), output = batches[0], None
            if rows:
                if (layout := layout_of(data)) not in known:
                    known[layout] = fields.to_predict(data, feeder.reader.labelled)
                roles = known[layout]
                last = roles, roles.select(as_dict(data) if roles.named else data), rows
                with run.hooks.around("around_forward"):
                    output = run.objective.infer(*last[:2])
            batches = feed.take(1)  # while the device works
            own.append(Part(outputs.on_host(output), rows))
        parts = _in_order(run, own)
        if not parts:
            raise DataError("the data to predict gave no rows")
        trials = []
        if is_unclear(parts):
            trials = _in_order(run, _trial(run, *last) if last else [])
    return join(parts, trials)


def _in_order(run: Run, own: list[Part]) -> list[Part]:
    """The parts of all ranks that have rows: batch by batch, and within one, rank by rank."""
    ranks = outputs.gather(run.state.group, own)
    return [part for parts in zip_longest(*ranks) for part in parts if part and part.rows]


def _trial(run: Run, roles: Roles, inputs: Any, rows: int) -> list[Part]:
    """The output for a batch of another size, which shows what in it belongs to the rows."""
    chosen = list(range(rows - 1)) if rows > 2 else [*range(rows), 0]
    try:
        with run.hooks.around("around_forward"):
            output = run.objective.infer(roles, outputs.take_rows(inputs, rows, chosen))
    except Exception:  # the batch cannot be cut, as with a graph: `join` does without
        return []
    return [Part(outputs.on_host(output), len(chosen))]
