"""From the outputs of the batches to one result for each row.

What belongs to the rows is what grows with them. Where all batches are of one size and leave that
unclear, a trial batch of another size shows it. Its values are not part of the result.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.errors import DataError
from fleettrain.utils import tree


class Part(NamedTuple):
    """The output for one batch, or a piece of it."""

    value: Any
    rows: int


def is_unclear(parts: list[Part]) -> bool:
    """Whether `join` needs a trial batch."""
    return len({part.rows for part in parts}) == 1 and _is_unclear(parts, nested=False)


def _is_unclear(parts: list[Part], nested: bool) -> bool:
    (first, rows), several = parts[0], len(parts) > 1
    if isinstance(first, np.ndarray):
        if first.shape[:1] != (rows,):
            return first.ndim > 0
        return several and (rows in first.shape[1:] or (nested and _is_constant(parts)))
    if isinstance(first, Ragged) or not isinstance(first, (tuple, list, Mapping)):
        return False
    if may_be_rows(first, rows):
        arrays = any(isinstance(leaf, np.ndarray) for leaf in tree.leaves(first))
        return several and (arrays or _is_batched(first, rows))
    return any(_is_unclear(pieces(parts, key), nested=True) for key in keys_of(first))


def join(
    parts: list[Part], trials: list[Part], name: str = "the output", rows_first: bool = False
) -> Any:
    """Join `parts`, with `trials` as further evidence of their form. `name` is for errors.

    With `rows_first`, as for a table, every array and list of the result has one item for each row.
    """
    known = [part for part in parts + trials if part.value is not None]
    if all(part.value is None for part in parts):
        return None
    first = known[0].value
    if isinstance(first, Ragged):
        return _join_ragged(parts, name)
    if all(may_be_rows(*part) for part in known) and _is_rows(known, len(parts), name):
        return [row for value, rows in parts for row in ([None] * rows if value is None else value)]
    if not isinstance(first, (tuple, list, Mapping)):
        trials = [trial for trial in trials if trial.value is not None]
        return _join_leaves(parts, trials, name, rows_first)
    if len({len(p.value) if isinstance(p.value, (tuple, list)) else -1 for p in known}) > 1:
        raise _not_rows(name, known)
    keys = dict.fromkeys(key for part in parts if part.value for key in keys_of(part.value))
    items = [
        join(pieces(parts, key), pieces(trials, key), f"{name}[{key!r}]", rows_first)
        for key in keys
    ]
    return rebuilt(() if rows_first and isinstance(first, list) else first, keys, items)


def rebuilt(like: Any, keys: Iterable[Any], items: list[Any]) -> Any:
    """`items` in the same kind of container as `like`."""
    if isinstance(like, Mapping):
        return dict(zip(keys, items, strict=True))
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def keys_of(node: Any) -> Any:
    return node if isinstance(node, Mapping) else range(len(node))


def pieces(parts: list[Part], key: Any) -> list[Part]:
    """The item `key` of each part, or None where it has none."""
    nodes = (tuple, list, Mapping)
    return [
        Part(value[key] if isinstance(value, nodes) and key in keys_of(value) else None, rows)
        for value, rows in parts
    ]


def may_be_rows(value: Any, rows: int) -> bool:
    return type(value) in (list, tuple) and len(value) == rows


def _is_batched(value: Any, rows: int) -> bool:
    """Whether `value` can be several outputs: it holds an array or a list with all the rows."""
    if isinstance(value, np.ndarray):
        return value.shape[:1] == (rows,)
    if not isinstance(value, (tuple, list, Mapping)):
        return False
    items = [value[key] for key in keys_of(value)]
    return any(_is_batched(x, rows) or (type(x) is list and len(x) == rows) for x in items)


def _is_rows(known: list[Part], batches: int, name: str) -> bool:
    """Whether sequences as long as their batches hold one item a row, and not several outputs."""
    if len({part.rows for part in known}) > 1 or not all(_is_batched(*part) for part in known):
        return True
    if isinstance(known[0].value, tuple):
        return False
    numbers = any(isinstance(leaf, np.ndarray) for leaf in tree.leaves(known[0].value))
    if batches == 1 or not numbers:
        return True
    raise DataError(
        f"{name} is a list of {known[0].rows}, as many as each batch has rows, so it could hold "
        "one item a row or several outputs. Return a tuple for several outputs, or predict with "
        "another batch_size"
    )


def _join_leaves(parts: list[Part], trials: list[Part], name: str, rows_first: bool) -> Any:
    if any(part.value is None for part in parts):
        each = [
            _join_leaves([p], [], name, rows_first) if p.value is not None else [None] * p.rows
            for p in parts
        ]
        return [row for rows in each for row in rows]
    if not all(isinstance(p.value, (np.ndarray, np.generic, int, float)) for p in parts + trials):
        return [value for value, rows in parts for _ in range(rows)]
    known = [Part(np.asarray(value), rows) for value, rows in parts + trials]
    most = max(value.ndim for value, _ in known)
    # `squeeze()` takes the first axis off a batch of one row.
    known = [Part(v[None] if n == 1 and v.ndim == most - 1 else v, n) for v, n in known]
    arrays = [value for value, _ in known[: len(parts)]]
    for axis in range(most):
        if all(value.ndim == most and value.shape[axis] == rows for value, rows in known):
            if len({(*a.shape[:axis], *a.shape[axis + 1 :]) for a in arrays}) == 1:
                whole = np.concatenate(arrays, axis)
                return np.moveaxis(whole, axis, 0) if rows_first else whole
            return [row for a in arrays for row in np.moveaxis(a, axis, 0)]  # of other lengths
    if all(value.shape in ((), (1,)) for value, _ in known):  # such as a batch's loss
        return np.repeat(np.stack(arrays), [part.rows for part in parts], 0)
    if not rows_first and _is_constant(known):  # such as a table of class prototypes
        return arrays[0]
    raise _not_rows(name, known)


def _is_constant(parts: list[Part]) -> bool:
    return all(np.array_equal(part.value, parts[0].value) for part in parts[1:])


def _join_ragged(parts: list[Part], name: str) -> Ragged:
    if not all(isinstance(v, Ragged) and len(v.lengths) == rows for v, rows in parts):
        raise _not_rows(f"{name}.lengths", pieces(parts, 1))
    return Ragged(*map(np.concatenate, zip(*(part.value for part in parts), strict=True)))


def _not_rows(name: str, parts: list[Part]) -> DataError:
    def form(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return f"the shape {list(value.shape)}"
        return f"{len(value)} items" if isinstance(value, (tuple, list)) else f"{value!r:.40}"

    forms = list(dict.fromkeys(f"{form(value)} for {rows} rows" for value, rows in parts))
    return DataError(
        f"predict gives one result for each row, but {name} has {', and '.join(forms[:3])}. Let "
        "forward return a tensor whose first axis is the rows, a list with one item for each row, "
        "or a Ragged"
    )
