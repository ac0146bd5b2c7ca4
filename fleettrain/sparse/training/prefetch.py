"""One request for all the look-ups of a batch, however many the model makes.

Rows are found by id among those that were fetched, and a look-up that misses one asks for itself.
So a wrong forecast costs time, and never changes a result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fleettrain.sparse.table.table import CHUNK_BYTES
from fleettrain.sparse.training.lookup import Lookup
from fleettrain.sparse.training.routes import Field, Matcher, Route, fields_of

_REQUEST_BYTES = 4 * CHUNK_BYTES  # well within a message


@dataclass
class _Plan:
    """For one kind of batch."""

    #: By table, and by whether it is looked up for learning.
    routes: dict[tuple[Lookup, bool], list[Route]] = field(default_factory=dict)
    failures: int = 0  # the batches in a row that needed several requests


class Prefetcher:
    """Learns from earlier batches which fields go to which of some shared tables."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self._lookups = lookups
        self._plans: dict[Any, _Plan] = {}
        self._plan: _Plan | None = None
        self._fields: list[Field] = []

    def begin(self, batch: Any, training: bool) -> None:
        """Fetch the rows that the model is likely to ask for, given `batch`."""
        self.end()
        self._fields = fields = list(fields_of(batch))
        self._plan = plan = self._plans.setdefault((training, len(fields)), _Plan())
        for lookup in self._lookups:
            lookup.calls = []
        pending, size = [], 0
        for (lookup, learning), routes in plan.routes.items():
            ids = np.concatenate([route.keys(fields) for route in routes])
            cost = 4 * len(ids) * lookup.table.spec.dim * (4 if lookup.cache else 1)
            if size + cost <= _REQUEST_BYTES:  # beyond that, a request's own cost is negligible
                pending.append(lookup.fetch(ids, learning))
                size += cost
        for receive in pending:
            receive()

    def end(self) -> None:
        """Drop the fetched rows, as the tables may change, and learn from the look-ups."""
        plan, self._plan = self._plan, None
        if plan is not None:
            own = sum(call.asked for lookup in self._lookups for call in lookup.calls or ())
            plan.failures = plan.failures + 1 if own + bool(plan.routes) > 1 else 0
            # Ever more rarely, for a model whose ids cannot be told from the batch.
            if plan.failures.bit_count() == 1:
                plan.routes = self._learn()
        self._fields = []
        for lookup in self._lookups:
            lookup.calls, lookup.fetched = None, {}

    def _learn(self) -> dict[tuple[Lookup, bool], list[Route]]:
        matcher = Matcher(self._fields)
        found: dict[tuple[Lookup, bool], set[Route]] = {}
        for lookup in self._lookups:
            for call in lookup.calls or ():
                routes = matcher.routes(Field(call.ids))
                found.setdefault((lookup, call.learning), set()).update(routes)
        return {key: list(routes) for key, routes in found.items() if routes}
