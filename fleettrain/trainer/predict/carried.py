"""The fields of a batch that name its rows, to be written beside the predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fleettrain.core.batch.roles import LABEL_KEYS, WEIGHT_KEY, Key, Roles, WholeBatch, as_dict
from fleettrain.errors import DataError
from fleettrain.trainer.predict.outputs import on_host


def carried(batch: Any, rows: int, roles: Roles, keep: Sequence[Key]) -> dict[str, Any]:
    """The fields in `keep`, and the unused ones of a dict that have one value a row."""
    by_name = isinstance(batch, Mapping) or hasattr(batch, "_fields")
    fields = as_dict(batch) if by_name else dict(enumerate(batch))
    if missing := [key for key in keep if key not in fields]:
        raise DataError(
            f"keep= names {missing[0]!r}, but the batch has the fields {list(fields)}. "
            "Name one of those"
        )
    found, unused = {}, roles.unused if roles.named else []
    if by_name and isinstance(roles, WholeBatch):  # nothing shows what a predict_step reads
        unused = [key for key in fields if key not in (*LABEL_KEYS, WEIGHT_KEY)]
    for key in dict.fromkeys([*keep, *unused]):
        value = on_host(fields[key])
        if key in keep or _is_column(value, rows):
            name = f"field_{key}" if isinstance(key, int) else str(key)
            found[name] = value.copy() if isinstance(value, np.ndarray) else value
    return found


def _is_column(value: Any, rows: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.shape in ((rows,), (rows, 1))
    is_list = isinstance(value, list | tuple) and len(value) == rows
    return is_list and all(isinstance(item, str | bytes | int) for item in value)
