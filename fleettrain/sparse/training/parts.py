"""Tables as the parts of a save: a header, then runs of rows that any placement can take back."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from paddle import nn

from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.sparse.table.protocol import Counts, Rows
from fleettrain.sparse.training.detect import TableLayer
from fleettrain.sparse.training.header import check_header
from fleettrain.sparse.training.learner import Learner
from fleettrain.sparse.training.tables import Tables


def _describe(layer: nn.Layer, learner: Learner, with_optimizer: bool) -> dict[str, Any]:
    table, status = learner.lookup.table, learner.lookup.table.status()
    shared = learner.borrowed.shared if learner.borrowed and with_optimizer else {}
    return {
        "dim": table.spec.dim,
        **(layer.settings() if isinstance(layer, TableLayer) else {}),
        "steps": status.steps,
        "clock": status.clock,
        "state": list(learner.state_names) if with_optimizer else [],
        "shared_state": {name: to_numpy(tensor) for name, tensor in shared.items()},
    }


def parts_of(tables: Tables, with_optimizer: bool) -> Iterator[Any]:
    """On the main worker alone: the parts to save, with or without the optimizer's state."""
    # The weights of an nn.Embedding are saved with the model's, so only its state needs parts.
    saved = {n: each for n, each in tables.learners.items() if with_optimizer or not each.adapter}
    if saved:
        header = {n: _describe(tables.layers[n], each, with_optimizer) for n, each in saved.items()}
        yield {"tables": header}
    for name, learner in saved.items():
        for rows in learner.lookup.table.chunks():
            rows = rows if with_optimizer else rows._replace(state=rows.state[:, :0])
            yield {"table": name, **rows._asdict()}
        for counts in learner.lookup.table.waiting():
            yield {"table": name, "waiting": counts._asdict()}


def load_parts(tables: Tables, parts: Iterable[Any]) -> None:
    """The main worker has the parts. Optimizer state is taken only during `fit`."""
    tables.refresh()
    parts, main = iter(parts), tables.group.rank == 0
    header = tables.group.broadcast(next(parts, {"tables": {}})["tables"])
    check_header(tables.model, header, tables.in_fit)
    loading = {
        name: learner
        for name, learner in tables.learners.items()
        if header.get(name) and (tables.in_fit or not learner.adapter)
    }
    for name, learner in loading.items():
        saved, table = header[name], learner.lookup.table
        learner.lookup.filled = True
        if not tables.in_fit:
            learner.adopt(None, None)
        # State that starts afresh needs the bias correction of a first step.
        same = tuple(saved["state"]) == learner.state_names
        for key, tensor in learner.borrowed.shared.items() if learner.borrowed and same else ():
            if key in saved["shared_state"]:
                assign(tensor, saved["shared_state"][key])
        if main:
            table.clear(saved.get("clock", saved["steps"]))  # the first release had one count
            table.restart(len(learner.state_names), steps=saved["steps"] if same else 0)
    for part in parts:
        if (name := part["table"]) not in loading:
            continue
        if "waiting" not in part:
            _write(loading[name], header[name]["state"], Rows(*(part[f] for f in Rows._fields)))
        elif (table := loading[name].lookup.table).spec.min_count > 1:
            table.write_waiting(Counts(**part["waiting"]))
    for name, learner in tables.learners.items():
        if learner.adapter and tables.in_fit:
            learner.adapter.upload(learner.initial, send=main and name not in loading)
    tables.group.barrier()
    for learner in tables.learners.values():
        if learner.lookup.cache:
            learner.lookup.cache.reset()


def _write(learner: Learner, state_names: list[str], rows: Rows) -> None:
    table = learner.lookup.table
    if tuple(state_names) != learner.state_names:
        shape = len(rows.ids), len(learner.state_names) * table.spec.dim
        rows = rows._replace(state=np.full(shape, learner.initial, np.float32))
    table.write(rows)
