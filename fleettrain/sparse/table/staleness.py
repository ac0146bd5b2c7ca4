"""Updates from a worker whose copy of the rows is out of date. `SharedRowStore` describes them."""

import numpy as np

from fleettrain.sparse.table.protocol import Rows
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table, check


def compensate(
    table: Table, ids: np.ndarray, grads: np.ndarray, seen: np.ndarray, rule: Rule, strength: float
) -> None:
    for array in (grads, seen):
        check(array, np.float32, len(ids), table.spec.dim)
    grads = grads * rule.scale
    grads += strength * grads * grads * (table.read(ids, True) - seen)
    table.update(ids, grads, rule._replace(scale=1.0))


def merge(table: Table, change: Rows, steps: int) -> None:
    """A change is divided by the number of workers that changed the row meanwhile.

    So a common row moves by their average, and a rare one by the whole change.
    """
    table.check_rows(change)
    rows = table.export(change.ids)
    others = (rows.usage[:, :1].astype(np.int64) - change.usage[:, :1]).clip(0)
    rows.weights[:] += change.weights / (1 + others).astype(np.float32)
    ahead = int(np.uint32(steps)) - table.steps  # below 0 for a worker that is behind the others
    rows.usage[:, 0] += 1
    rows.usage[:, 1] = rows.usage[:, 1].clip(max(0, table.clock + ahead))
    table.write(rows._replace(state=change.state))
    table.advance(max(0, ahead))
