"""Reading a few rows of a script's own dataset, and leaving it as it was."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fleettrain.core import seeding
from fleettrain.data import reach
from fleettrain.data.digests import rows_signature

PROBED_ROWS = 32


def named_fields(row: Any, name: str = "field ") -> Iterator[tuple[str, Any]]:
    """The fields of a row or a batch, with names such as "field 0" and "field 1.user"."""
    prefix = name if name == "field " else f"{name}."
    if isinstance(row, Mapping):
        for key, item in row.items():
            yield from named_fields(item, f"{prefix}{key}")
    elif isinstance(row, tuple) or (isinstance(row, list) and name == "field "):
        for place, item in enumerate(row):
            yield from named_fields(item, f"{prefix}{place}")
    else:
        yield "field 0" if name == "field " else name, row


def steady_fields(source: Any, read: Callable[[], list[Any]]) -> dict[str, Any]:
    """A signature for each field of the rows that `read` gives. None for one that is random.

    The rows are read twice under different seeds, which tells augmentation from data.
    """
    readings, restore = [], reach.restorer(source)
    try:
        for seed in (0, 1):
            fields = defaultdict(list)
            with seeding.generators_kept():
                seeding.seed_all(seeding.ROW, seed)
                reach.reseed(source, seed)
                for row in read():
                    for name, value in named_fields(row):
                        fields[name].append(value)
                readings.append({name: rows_signature(values) for name, values in fields.items()})
    except Exception:  # the run meets it again when it reaches that row, and reports it there
        return {}
    finally:
        restore()
    first, second = readings
    return {name: value if value == second.get(name) else None for name, value in first.items()}
