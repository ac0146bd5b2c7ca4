"""JSON Lines."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from fleettrain.data.files import BOM
from fleettrain.data.remote import Location
from fleettrain.data.tables import cells
from fleettrain.data.tables.file import Columns
from fleettrain.data.tables.records import Dialect, RecordFile
from fleettrain.data.tables.text_files import HEAD_BYTES

MAX_DEPTH, MAX_KEYS = 16, 256  # of the lists and objects within a column that is read
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH}"


class JsonLines(RecordFile):
    """One object a line. A key that a line lacks is a missing value.

    Python parses it, as pyarrow rounds integers past 2**63 and refuses a column of mixed types.
    """

    def __init__(self, path: Location, gzipped: bool, head: bytes) -> None:
        self.path, self.gzipped, self.dialect = path, gzipped, Dialect(ord(" "), False)
        self.first_byte = len(BOM) * head.startswith(BOM)
        super().__init__(str(path), [])
        keys: dict[str, Any] = {}
        lines = [
            line for line in re.split(b"[\r\n]", head[self.first_byte :]) if line.strip(b" \t")
        ]
        if len(head) == HEAD_BYTES:
            del lines[-1:]  # it is cut off
        for row, line in enumerate(lines):
            keys.update(self._object(row, line))
        self.header = list(keys)

    def select(self, names: Sequence[str]) -> None:
        self.header = self.header or list(names)  # the first line is longer than the head
        super().select(names)

    def parse(self, text: np.ndarray, spans: np.ndarray, rows: np.ndarray) -> Columns:
        data = text.tobytes()
        lines = (data[start:end] for start, end in spans.tolist())
        objects = list(map(self._object, rows.tolist(), lines))
        columns = {}
        for name, place in self.places.items():
            key = self.header[place]
            values = [each.get(key) for each in objects]
            if cause := _too_intricate(values):
                row = bisect_left(range(len(values)), True, key=partial(_fails_by, values))
                raise self.error(int(rows[row]), name, f"{cause}. Store plain values or lists.")
            columns[name] = cells.from_python(values)
        return columns

    def _object(self, row: int, line: bytes) -> dict[str, Any]:
        try:
            value = json.loads(line.decode())
        except RecursionError:
            raise self.error(row, None, f"{_TOO_DEEP}. Store plain values or lists.") from None
        except ValueError as error:
            cause = f"{getattr(error, 'msg', error)}. Each line must be one JSON object, in UTF-8."
            raise self.error(row, None, cause) from None
        if not isinstance(value, dict):
            raise self.error(
                row, None, f"{line.decode():.60} is not a JSON object. Write one object a line"
            )
        return value


def _too_intricate(values: list[Any]) -> str:
    """Why pyarrow should not be given these values. It makes a column of each key in them."""
    keys = 0
    for _ in range(MAX_DEPTH + 1):
        kinds = set(map(type, values))
        if not kinds & {list, dict}:
            return ""
        objects = [value for value in values if type(value) is dict] if dict in kinds else []
        if (keys := keys + len(set(chain.from_iterable(objects)))) > MAX_KEYS:
            return f"the objects up to here have more than the limit of {MAX_KEYS} different keys"
        lists = (value for value in values if type(value) is list)
        values = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, objects))]
    return _TOO_DEEP


def _fails_by(values: list[Any], row: int) -> bool:
    return bool(_too_intricate(values[: row + 1]))
