"""Predictions, written to a Parquet or CSV file as they come."""

import os
import posixpath
import secrets
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from fleettrain.core.batch.roles import Key
from fleettrain.errors import ConfigError, DataError
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.predict import columns
from fleettrain.trainer.predict.join import Part, join
from fleettrain.trainer.predict.loop import Predictor, Round
from fleettrain.trainer.run import Run

_GROUP_BYTES = 1 << 22  # held back, to make one row group
_GROUP_TABLES = 256


def predict_to(run: Run, feeder: Feeder, path: str | os.PathLike[str], keep: Sequence[Key]) -> None:
    """On every rank. The main one writes."""
    state, file = run.state, _File(os.fspath(path))
    predictor = Predictor(run, feeder, keep)
    try:
        state.on_main(partial(file.open, feeder.reader.row_names() if state.is_main else {}))
        with run.trained_weights(), closing(predictor.rounds()) as rounds:
            for each in rounds:
                result = predictor.joined(each.parts, rows_first=True)
                state.on_main(partial(file.add, each, result))
        state.on_main(file.finish)
    finally:
        file.discard()


class _File:
    """A table that has its name only once it is whole."""

    def __init__(self, url: str) -> None:
        self._is_csv = url.lower().endswith(".csv")
        if not (self._is_csv or url.lower().endswith((".parquet", ".pq"))):
            raise ConfigError(f"to= must name a file that ends in .parquet or .csv, not {url!r}")
        self._url, self._rows = url, 0
        self._file: Any = None
        self._writer: Any = None
        self._held: list[pa.Table] = []
        self._bytes = 0

    def open(self, row_names: dict[str, Any]) -> None:
        self._row_names = row_names
        self._system, self._path = fsspec.core.url_to_fs(self._url)
        if self._system.isdir(self._path):
            raise ConfigError(f"{self._url} is a folder. Give to= the name of a file")
        folder, name = posixpath.split(self._path)
        self._system.makedirs(folder, exist_ok=True)
        self._partial = posixpath.join(folder, f".{name}.{secrets.token_hex(4)}.partial")
        self._file = self._system.open(self._partial, "wb")

    def add(self, each: Round, result: Any) -> None:
        rows = sum(part.rows for part in each.parts)
        first, self._rows = self._rows, self._rows + rows
        found = [(name, values[first : self._rows]) for name, values in self._row_names.items()]
        found += [(name, _carried(each, name)) for name in each.carried[0]]
        outputs = list(columns.named_outputs(result))
        # A model may hand its rows' ids on.
        same = {n for n, v in outputs for m, w in found if n == m and np.array_equal(v, w)}
        table = columns.table(found + [o for o in outputs if o[0] not in same], rows, self._is_csv)
        self._held.append(table)
        self._bytes += table.nbytes
        if self._bytes > _GROUP_BYTES or len(self._held) >= _GROUP_TABLES:
            self._write()

    def finish(self) -> None:
        self._write()
        self._writer.close()
        if "file" in self._system.protocol:  # or a power cut could leave the name without the rows
            self._file.flush()
            os.fsync(self._file.fileno())
        self._file.close()
        self._system.mv(self._partial, self._path)
        self._file = None

    def discard(self) -> None:
        if self._file is not None:
            for opened in filter(None, (self._writer, self._file)):
                with suppress(OSError, pa.ArrowException):  # the first error is the one to show
                    opened.close()
            with suppress(OSError):
                self._system.rm_file(self._partial)

    def _write(self) -> None:
        held, self._held, self._bytes = self._held, [], 0
        if not held:
            return
        names = self._schema.names if self._writer else held[0].column_names
        if other := next((t.column_names for t in held if t.column_names != names), None):
            raise DataError(
                f"the predictions' columns change between batches, by {set(names) ^ set(other)}. "
                "Return the same keys for each, and write vectors of several lengths to Parquet"
            )
        try:
            table = pa.concat_tables(held, promote_options="permissive")
            if self._writer is None:
                self._begin(table.schema)
            table = table.cast(self._schema)
        except pa.ArrowException as error:
            raise DataError(
                f"a column of the predictions changes its type between batches: {error}. Return "
                "arrays of one type, or write the items of predict_batches yourself"
            ) from error
        self._writer.write_table(table)

    def _begin(self, schema: pa.Schema) -> None:
        # A column that has been empty so far must be able to take whatever comes.
        self._schema: pa.Schema = pa.schema(
            field.with_type(pa.string()) if pa.types.is_null(field.type) else field
            for field in schema
        )
        writer = pa.csv.CSVWriter if self._is_csv else pa.parquet.ParquetWriter
        self._writer = writer(self._file, self._schema)


def _carried(each: Round, name: str) -> Any:
    values = [names.get(name) for names in each.carried]
    if all(isinstance(value, list | tuple) and not hasattr(value, "_fields") for value in values):
        return list(chain.from_iterable(values))  # type: ignore[arg-type]
    parts = [Part(value, part.rows) for value, part in zip(values, each.parts, strict=True)]
    return join(parts, [], f"the field {name!r}", rows_first=True)
