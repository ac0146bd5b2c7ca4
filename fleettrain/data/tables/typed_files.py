"""Parquet files, and tables in memory."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fleettrain.data.remote import Location
from fleettrain.data.tables import cells
from fleettrain.data.tables.column_chunks import column_chunks
from fleettrain.data.tables.file import Columns, Piece, Segment, TableFile, opened, reading
from fleettrain.errors import ConfigError, DataError

_CELL_BYTES = 8  # what a value takes once it is decoded, however well it was packed
_DICTIONARY_BYTES = 2  # a column that packs into less for each row is mostly repeats
MAX_ROW_BYTES = 64 << 20  # decoded, on average in a row group; a list can pack into next to nothing


class Parquet(TableFile):
    """A Parquet file. Each row group is a segment, of which only the wanted columns are read."""

    def __init__(self, path: Location) -> None:
        self.path = path
        metadata = _metadata(self)
        with reading(path):
            names = metadata.schema.to_arrow_schema().names
            self._rows = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
            if min(self._rows, default=0) < 0 or sum(self._rows) != metadata.num_rows:
                raise ValueError("its counts of rows disagree")
        super().__init__(str(path), names)

    def count(self) -> int:
        return sum(self._rows)

    def start(self, most: int | None = None) -> Generator[Piece, None, None]:
        for segment in self.segments(most):
            yield from segment.pieces

    def segments(self, most: int | None = None) -> list[Segment]:
        row_bytes = self._row_bytes if self.count() else 1
        # Larger than those of text, which takes longer to decode than to hand over.
        step = most or max(4 * self.piece_bytes // row_bytes, 1)
        firsts = np.cumsum([0, *self._rows]).tolist()
        return [
            Segment(rows * row_bytes, self._group(group, firsts[group], step, row_bytes))
            for group, rows in enumerate(self._rows)
            if rows
        ]

    @cached_property
    def _row_bytes(self) -> int:
        group = self._rows.index(max(self._rows))
        return max(_size(self._chunks(group, self.sized)) // self._rows[group], _CELL_BYTES)

    def _chunks(self, group: int, wanted: Iterable[str]) -> list[pq.ColumnChunkMetaData]:
        names = {self.header[self.places[name]] for name in wanted}
        with reading(self.path):
            return column_chunks(_metadata(self), group, names)

    def _group(
        self, group: int, first: int, step: int, row_bytes: int
    ) -> Generator[Piece, None, None]:
        total, decoder = self._rows[group], self._decode(group, step)

        def load(start: int, rows: np.ndarray | None) -> Columns:
            try:
                batch = next(batch for at, batch in decoder if at == start)
            except MemoryError:  # the metadata tell only of the average row
                raise DataError(
                    f"{self.name}: rows {first + start + 1} to {first + min(start + step, total)} "
                    "do not fit into memory. Cut their longest texts and lists"
                ) from None
            if start + step >= total:
                decoder.close()
            batch = batch if rows is None else batch.take(rows)
            return {n: cells.whole(batch[self.header[place]]) for n, place in self.places.items()}

        for start in range(0, total, step):
            rows = min(step, total - start)
            yield Piece(self, first + start, rows, rows * row_bytes, partial(load, start))

    def _decode(self, group: int, step: int) -> Generator[tuple[int, pa.Table], None, None]:
        """A row group, `step` rows at a time. The file is opened only once rows are asked for."""
        names = list(dict.fromkeys(self.header[place] for place in self.places.values()))
        metadata, total, local = _metadata(self), self._rows[group], isinstance(self.path, Path)
        chunks = self._chunks(group, self.places)
        if _size(chunks) > MAX_ROW_BYTES * total:
            raise DataError(
                f"{self.where(sum(self._rows[:group]))} or one near it is larger than the limit of "
                f"{MAX_ROW_BYTES >> 20} MiB. Cut its longest text or list"
            )
        with reading(self.path):
            repeated = [
                chunk.path_in_schema
                for chunk in chunks
                if chunk.path_in_schema in names
                and chunk.physical_type == "BYTE_ARRAY"
                and chunk.total_uncompressed_size < _DICTIONARY_BYTES * total
            ]
        with (
            opened(self.path) as stream,
            pq.ParquetFile(
                str(self.path) if local else stream,
                metadata=metadata,
                read_dictionary=repeated,
                buffer_size=1 << (16 if local else 20),
                pre_buffer=False,
            ) as file,
        ):
            batches = file.iter_batches(step, [group], names, use_threads=False)
            held: list[pa.RecordBatch] = []
            for start in range(0, total, step):
                while sum(map(len, held)) < min(step, total - start):  # a batch may come short
                    if (batch := next(batches, None)) is None:
                        raise ValueError("it has fewer rows than it says")
                    held.append(batch)
                table = pa.Table.from_batches(held)
                held = table[step:].to_batches() if len(table) > step else []
                yield start, table[:step]


def _size(chunks: list[pq.ColumnChunkMetaData]) -> int:
    return sum(max(c.total_uncompressed_size, _CELL_BYTES * c.num_values) for c in chunks)


@lru_cache(32)  # not kept for every file, as a job may have thousands
def _metadata(file: Parquet) -> pq.FileMetaData:
    with opened(file.path) as stream:
        return pq.read_metadata(stream)


class InMemory(TableFile):
    """A DataFrame, an Arrow table or anything that gives one, a dict of columns, or dicts."""

    def __init__(self, data: Any) -> None:
        name = f"the {type(data).__name__}"
        if hasattr(data, "iloc") and hasattr(data, "columns"):
            keys, self._column = list(data.columns), lambda place: data.iloc[:, place]
        elif isinstance(data, Mapping):
            keys, self._column = list(data), lambda place: data[keys[place]]
        elif isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
            keys = list(dict.fromkeys(key for row in data for key in row))
            self._column = lambda place: [row.get(keys[place]) for row in data]
        elif hasattr(data, "with_format") and hasattr(data, "__len__"):  # of Hugging Face
            table = data.with_format("arrow")[:]
            keys, self._column = table.column_names, table.column
        elif hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
            table = pa.table(data)
            keys, self._column = table.column_names, table.column
        else:
            raise ConfigError(
                f"A table is a path, a URL, a list of those, or a DataFrame, not {data!r:.80}"
            )
        super().__init__(name, [*map(str, keys)])
        self.columns: Columns = {}

    def select(self, names: Sequence[str]) -> None:
        super().select(names)
        for name, place in self.places.items():
            if isinstance(values := self._column(place), str) or not hasattr(values, "__len__"):
                raise DataError(
                    f"{self.name}: {name!r} is one value, not a column of them. Put it in a list"
                )
            self.columns[name] = cells.from_python(values)
        if len({*map(len, self.columns.values())}) > 1:
            lengths = {name: len(column) for name, column in self.columns.items()}
            raise DataError(
                f"{self.name} has columns of different lengths: {lengths}. "
                "Give each a value for every row"
            )

    def count(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    def pieces(self) -> list[Piece]:
        total = self.count()
        sizes = (self.columns[name].nbytes // max(total, 1) for name in self.sized)
        row_bytes = sum(max(size, _CELL_BYTES) for size in sizes) or 1
        step = max(self.piece_bytes // row_bytes, 1)
        counts = {first: min(step, total - first) for first in range(0, total, step)}
        return [
            Piece(self, first, rows, rows * row_bytes, partial(self._load, first, rows))
            for first, rows in counts.items()
        ]

    def _load(self, first: int, count: int, rows: np.ndarray | None) -> Columns:
        parts = {name: column.slice(first, count) for name, column in self.columns.items()}
        return parts if rows is None else {name: part.take(rows) for name, part in parts.items()}
