"""Sharding and batching of lines, for any parser."""

import ctypes
import re
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.data.clicks.lines import END, FILE, OFFSET, START, Lines, windows
from fleettrain.data.digests import files_signature
from fleettrain.data.files import Paths, TextFile, find_files
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.prefetch import prefetch
from fleettrain.errors import ConfigError, DataError, suggest

BUFFER_BYTES = 32 << 20
# Several batches are parsed in one call, so that small batches cost little Python.
_CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 4096


class ParsedLines(NamedTuple):
    """Parsed lines."""

    dense: np.ndarray
    ids: np.ndarray | Ragged
    labels: np.ndarray


class TextReader(Reader):
    """Text with one row a line. Every rank finds all line ends, and parses only its own lines."""

    def __init__(self, path: Paths, label_dtype: str, buffer_bytes: int) -> None:
        if label_dtype not in (dtypes := ("int64", "float32")):
            raise ConfigError(
                f"Unknown label_dtype {label_dtype!r}. {suggest(str(label_dtype), dtypes)}"
            )
        if buffer_bytes < 1:
            raise ConfigError(f"buffer_bytes must be positive, not {buffer_bytes}")
        self.files = [TextFile(file) for file in find_files(path)]
        self.label_dtype = label_dtype
        self.buffer_bytes = int(buffer_bytes)

    @abstractmethod
    def parse(self, spans: np.ndarray) -> ParsedLines:
        """Parse the lines that `spans` refers to, or raise `bad_line` for the first bad one."""

    def bad_line(self, span: np.ndarray, cause: str) -> DataError:
        return self.files[span[FILE]].error(
            int(span[OFFSET]), f"{cause.rstrip('.')}. Correct or remove the line"
        )

    def no_rows(self) -> DataError:
        others = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        return DataError(
            f"{self.files[0].path}{others}: no rows. "
            "Check that the path names the logs, and that they are whole"
        )

    def follow(self, vocabulary: dict[str, Any]) -> None:
        if vocabulary.get("inputs", {}).get("format") == "table":
            raise DataError(
                f"{self.files[0].path}: the model was trained on a Tabular, whose ids are hashes. "
                "Read this data with Tabular too."
            )

    def fingerprint(self) -> dict[str, Any]:
        return {"the contents of the files": files_signature([file.path for file in self.files])}

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        with closing(prefetch(self._chunks(plan), depth=4)) as chunks:
            for chunk in chunks:
                yield from chunk

    def _chunks(self, plan: Plan) -> Generator[list[Batch], None, None]:
        size, seen = plan.global_batch_size, 0
        held: list[Lines] = []  # the start of a batch that the next window continues
        with closing(windows(self.files, plan, self.buffer_bytes)) as stream:
            for window in stream:
                spans = window.spans[max(plan.start - seen, 0) :]
                seen += len(window.spans)
                if not len(spans):
                    yield []  # so that a long skip can be interrupted
                if held:
                    missing = size - sum(len(lines.spans) for lines in held)
                    rest = Lines(spans[:missing], window.memory)
                    if len(spans) < missing:
                        held.append(rest.copy())
                        continue
                    yield self._join([*held, rest], plan)
                    spans = spans[missing:]
                whole = len(spans) - len(spans) % size
                yield from self._split(spans[:whole].reshape(-1, size, 4), plan)
                held = [Lines(spans[whole:], window.memory).copy()] if whole < len(spans) else []
        if held:
            yield self._join(held, plan)
        if not seen:
            raise self.no_rows()

    def _join(self, parts: list[Lines], plan: Plan) -> list[Batch]:
        spans = np.concatenate([lines.spans for lines in parts])
        return self._batches(spans[None, plan.share(len(spans))])

    def _split(self, batches: np.ndarray, plan: Plan) -> Iterator[list[Batch]]:
        shares = batches[:, plan.share(plan.global_batch_size)]
        share_bytes = int((shares[..., END] - shares[..., START]).sum()) // max(len(shares), 1)
        step = min(_CHUNK_ROWS // max(shares.shape[1], 1), _CHUNK_BYTES // max(share_bytes, 1)) or 1
        for first in range(0, len(shares), step):
            yield self._batches(shares[first : first + step])

    def _batches(self, shares: np.ndarray) -> list[Batch]:
        """Parse equal shares, [batches, rows, 4], into one batch each."""
        count, rows, _ = shares.shape
        if not rows:
            return [EMPTY] * count
        dense, ids, labels = self.parse(np.ascontiguousarray(shares).reshape(-1, 4))

        def cut(array: np.ndarray) -> np.ndarray:
            return array.reshape(count, rows, *array.shape[1:])

        if isinstance(ids, Ragged):
            ends = cut(ids.lengths).sum(axis=(1, 2)).cumsum().tolist()
            flat = map(ids.ids.__getitem__, map(slice, [0, *ends], ends))
            fields = [cut(dense), map(Ragged, flat, cut(ids.lengths))]
        else:
            fields = [cut(dense), cut(ids)]
        if self.labelled:
            fields.append(cut(labels.astype(self.label_dtype)))
        return [Batch(data, rows) for data in zip(*fields, strict=True)]


def quote(span: np.ndarray, start: int, separators: bytes) -> str:
    """For a message: the text of a line from the address `start` to the next separator."""
    text = ctypes.string_at(start, min(int(span[END]) - start, 60))
    return repr(re.split(b"[%s]" % separators, text)[0].decode(errors="replace"))
