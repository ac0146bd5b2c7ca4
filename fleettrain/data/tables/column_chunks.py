"""What a Parquet file says about the columns of a row group."""

import io
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pyarrow.parquet as pq


class _Reached(Exception):
    """The reader has accepted the metadata, and now wants the data."""


class _NoData(io.RawIOBase):
    def readable(self) -> bool:
        return True

    def seek(self, *_: Any) -> int:
        return 0

    def tell(self) -> int:
        return 2**62  # its size

    def read(self, *_: Any) -> bytes:
        raise _Reached


def column_chunks(
    metadata: pq.FileMetaData, group: int, names: Collection[str]
) -> list[pq.ColumnChunkMetaData]:
    """Those of the columns with these names, and of all that is nested in them."""
    file = pq.ParquetFile(_NoData(), metadata=metadata, buffer_size=64, pre_buffer=False)
    places = [place for place, path in enumerate(file.reader.column_paths) if path[0] in names]
    # `column` aborts the process on metadata for which the reader raises. So that sees them first.
    with suppress(_Reached):
        next(file.reader.iter_batches(1, [group], places, use_threads=False), None)
    row_group = metadata.row_group(group)
    chunks = [row_group.column(place) for place in places]
    if any(chunk.num_values < row_group.num_rows for chunk in chunks):
        raise ValueError("it has fewer values than rows")
    return chunks
