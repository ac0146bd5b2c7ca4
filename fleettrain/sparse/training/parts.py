"""Tables as the parts of a save: a header, then runs of rows that any placement can take back."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.errors import CheckpointError
from fleettrain.sparse.table.table import Rows
from fleettrain.sparse.training.learner import Learner
from fleettrain.sparse.training.tables import Tables


def _describe(learner: Learner, with_optimizer: bool) -> dict[str, Any]:
    table = learner.lookup.table
    shared = learner.borrowed.shared if learner.borrowed and with_optimizer else {}
    return {
        "dim": table.spec.dim,
        "steps": table.steps,
        "state": list(learner.state_names) if with_optimizer else [],
        "shared_state": {name: to_numpy(tensor) for name, tensor in shared.items()},
    }


def parts_of(tables: Tables, with_optimizer: bool) -> Iterator[Any]:
    # The weights of an nn.Embedding are saved with the model's, so only its state needs parts.
    saved = {n: each for n, each in tables.learners.items() if with_optimizer or not each.adapter}
    if saved:
        yield {"tables": {name: _describe(each, with_optimizer) for name, each in saved.items()}}
    for name, learner in saved.items():
        for rows in learner.lookup.table.chunks():
            rows = rows if with_optimizer else rows._replace(state=rows.state[:, :0])
            yield {"table": name, **rows._asdict()}


def load_parts(tables: Tables, parts: Iterable[Any]) -> None:
    """The main worker has the parts. Optimizer state is taken only during `fit`."""
    parts, main = iter(parts), tables.group.rank == 0
    header = tables.group.broadcast(next(parts, {"tables": {}})["tables"])
    loading = {}
    for name, learner in tables.learners.items():
        dim = learner.lookup.table.spec.dim
        if name in header and header[name]["dim"] != dim:
            raise CheckpointError(
                f"table {name!r} was saved with {header[name]['dim']} columns, but has {dim}"
            )
        if name not in header and not learner.adapter:
            raise CheckpointError(f"the saved weights have no table {name!r}")
        if name in header and (tables.in_fit or not learner.adapter):
            loading[name] = learner

    for name, learner in loading.items():
        learner.lookup.filled = True
        if not tables.in_fit:
            learner.optimizer, learner.state_names, learner.initial = None, (), 0.0
        for key, tensor in learner.borrowed.shared.items() if learner.borrowed else ():
            if key in header[name]["shared_state"]:
                assign(tensor, header[name]["shared_state"][key])
        if main:
            learner.lookup.table.clear()
            learner.lookup.table.restart(len(learner.state_names), steps=header[name]["steps"])
    for part in parts:
        if (name := part["table"]) in loading:
            _write(loading[name], header[name]["state"], Rows(*(part[f] for f in Rows._fields)))
    for name, learner in tables.learners.items():
        if learner.adapter and tables.in_fit:
            learner.adapter.upload(learner.initial, send=main and name not in loading)
    tables.group.barrier()
    for cache in tables.caches:
        cache.reset()


def _write(learner: Learner, state_names: list[str], rows: Rows) -> None:
    table = learner.lookup.table
    if tuple(state_names) != learner.state_names:
        shape = len(rows.ids), len(learner.state_names) * table.spec.dim
        rows = rows._replace(state=np.full(shape, learner.initial, np.float32))
    table.write(rows)
