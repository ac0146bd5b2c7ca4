"""The history as a CSV file."""

import csv
import io
import numbers
import os
from collections.abc import Mapping
from itertools import count
from typing import Any

from fleettrain.callbacks.loggers.base import Logger
from fleettrain.callbacks.loggers.records import local_path
from fleettrain.core.state import State
from fleettrain.errors import ConfigError
from fleettrain.utils.log import say
from fleettrain.utils.spreadsheet import as_text

_FIRST = ["epoch", "step"]


class CSV(Logger):
    """Writes a row for each entry of the history, with a column for each of its numbers and texts.

    A resume goes on from the checkpoint. A new run first renames the log of an earlier one.

    Args:
        path: a local file.
        every_steps: also write a row this often, with the columns "train/loss" and so on.

    Example:
        Trainer(model, callbacks=[CSV("runs/first/history.csv")])
    """

    def __init__(self, path: str | os.PathLike[str], every_steps: int | None = None) -> None:
        super().__init__(every_steps)
        self.path = local_path(path, self)

    def open(self, state: State, mark: Mapping[str, Any]) -> None:
        self._state = state
        self.path.parent.mkdir(parents=True, exist_ok=True)
        columns, rows = self._read()
        if rows and not mark:
            names = (self.path.with_stem(f"{self.path.stem}.{number}") for number in count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            say(f"{self.path} is the log of another run, and is now called {aside.name}")
        self._rewrite(columns if mark else _FIRST, rows[: mark.get("rows", 0)])

    def write(self, values: Mapping[str, float], step: int) -> None:
        self._add({"epoch": self._state.epoch, "step": step, **values})

    def write_results(self, state: State) -> None:
        self._add({k: v for k, v in state.metrics.items() if isinstance(v, numbers.Real | str)})

    def mark(self) -> dict[str, Any]:
        return {"rows": self._count}

    def _add(self, values: Mapping[str, Any]) -> None:
        cells = {as_text(k): as_text(v) if isinstance(v, str) else v for k, v in values.items()}
        if new := [name for name in cells if name not in self._columns]:
            self._rewrite([*self._columns, *new], self._read()[1])
        with self.path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow([cells.get(name, "") for name in self._columns])
        self._count += 1

    def _read(self) -> tuple[list[str], list[list[str]]]:
        """The columns, and the rows that were written whole."""
        text = self.path.read_bytes().decode(errors="replace") if self.path.exists() else ""
        if text and not text.startswith(",".join(_FIRST)):
            raise ConfigError(f"{self.path} exists, and is no log of a run. Give CSV another path")
        lines = list(csv.reader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))
        return (lines[0], lines[1:]) if lines else (_FIRST, [])

    def _rewrite(self, columns: list[str], rows: list[list[str]]) -> None:
        partial = self.path.with_name(f".{self.path.name}.partial")
        with partial.open("w", encoding="utf-8", newline="") as file:
            padded = (row + [""] * (len(columns) - len(row)) for row in rows)
            csv.writer(file).writerows([columns, *padded])
        partial.replace(self.path)
        self._columns, self._count = columns, len(rows)
