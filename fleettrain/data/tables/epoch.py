"""The order of an epoch, and each rank's part of it.

Pieces are mixed into windows, and the rows of each window are shuffled. That takes only their
numbers of rows, so a rank decodes just its own rows, and a resumed run just those that are left.
"""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, pairwise, repeat
from typing import Any

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.data.mixing import interleave
from fleettrain.data.plan import EMPTY, Batch, Plan
from fleettrain.data.tables.file import Piece, TableFile
from fleettrain.data.tables.table import TableFiles

PIECES_PER_WINDOW = 32
_OPEN_RUNS = 8

#: A piece, which of its rows to decode (None for all), and their places in the result.
Request = tuple[Piece, np.ndarray | None, np.ndarray]


class Block:
    """Decoded rows: a dict of arrays, `Ragged`s and dicts of arrays."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields, self.rows = fields, len(fields["dense"])
        if isinstance(ids := fields["ids"], Ragged):
            self._starts = np.concatenate([[0], ids.lengths.sum(axis=1).cumsum()])

    def cuts(self, start: int, count: int, rows: int) -> Iterator[dict[str, Any]]:
        """`count` stretches of `rows` rows each."""
        return self._cut(self._fields, slice(start, start + count * rows), rows)

    def _cut(self, value: Any, span: slice, rows: int) -> Iterator[Any]:
        # Not a recursive closure, whose cycle would hold the window until a garbage collection.
        if isinstance(value, np.ndarray):
            return iter(
                value[span].reshape((span.stop - span.start) // rows, rows, *value.shape[1:])
            )
        if isinstance(value, Ragged):
            edges = pairwise(self._starts[span.start : span.stop + 1 : rows].tolist())
            ids = (value.ids[start:stop] for start, stop in edges)
            return map(Ragged, ids, self._cut(value.lengths, span, rows))
        items = zip(*(self._cut(item, span, rows) for item in value.values()), strict=True)
        return (dict(zip(value, item, strict=True)) for item in items)

    def batches(self, start: int, count: int, rows: int) -> Iterator[Batch]:
        if not rows:
            return repeat(EMPTY, count)
        return map(Batch, self.cuts(start, count, rows), repeat(rows))


class Recycler:
    """Gives arrays whose memory is used again once nothing refers to it.

    The system's work on fresh memory for each window takes as long as decoding Parquet.
    """

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=2)

    def __call__(self, shape: tuple[int, int], dtype: type) -> np.ndarray:
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = np.empty(size + size // 4, np.uint8)
        # Views keep `owner` alive, and not just `memory`, because a memoryview lies between them.
        owner: np.ndarray = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(owner, self._free.append, memory)
        return owner.reshape(shape)


def join(parts: Sequence[Any]) -> Any:
    """Fields of one structure, end to end."""
    if isinstance(parts[0], dict):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], Ragged):
        return Ragged(*map(np.concatenate, zip(*parts, strict=True)))
    # Files may differ in a column's type, and numpy would join int64 and uint64 as floats.
    return np.concatenate(parts, dtype=object if len({p.dtype for p in parts}) > 1 else None)


def epoch(
    table: TableFiles, plan: Plan, size: int, decode: Callable[[list[Request], int], dict[str, Any]]
) -> Generator[Iterator[Batch], None, None]:
    """This rank's batches, a window of about `size` bytes at a time."""
    whole, share, seen = plan.global_batch_size, plan.share(plan.global_batch_size), 0
    each = share.stop - share.start
    # The start of a pass that the next window continues. Every rank decodes all of such a pass,
    # as the shares depend on whether it turns out short.
    held: list[dict[str, Any]] = []
    with closing(_windows(table.files, plan, size)) as windows:
        for number, pieces in enumerate(windows):
            rows = sum(piece.rows for piece in pieces)
            skipped, seen = max(plan.start - seen, 0), seen + rows
            if skipped >= rows:
                yield iter(())  # so that a long skip can be interrupted
                continue
            order = plan.rng(1, number).permutation(rows) if plan.shuffle else np.arange(rows)
            order = order[skipped:]
            missing = -sum(len(part["dense"]) for part in held) % whole
            head = min(missing, len(order))
            passes, tail = divmod(len(order) - head, whole)
            if each < whole:
                own = order[head : len(order) - tail].reshape(passes, whole)[:, share]
                order = np.concatenate([order[:head], own.ravel(), order[len(order) - tail :]])
            if not len(order):
                yield iter([EMPTY] * passes)
                continue
            block = Block(decode(_requests(pieces, order, rows), len(order)))
            first: Iterator[Batch] = iter(())
            if head:
                held += block.cuts(0, 1, head)
                if head == missing:
                    first, held = _share(held, plan), []
            if tail:
                # A copy, which lets go of the window.
                held = [join([*block.cuts(block.rows - tail, 1, tail)])]
            batches = chain(first, block.batches(head, passes, each))
            # In two parts: reading ahead then begins once the last window is let go, and takes
            # its memory.
            yield iter([*islice(batches, min(passes // 8, 4))])
            yield batches
            del block, batches
    if held:
        yield _share(held, plan)
    if not seen:
        raise table.no_rows()


def _share(parts: list[dict[str, Any]], plan: Plan) -> Iterator[Batch]:
    block = Block(join(parts))
    share = plan.share(block.rows)
    return block.batches(share.start, 1, share.stop - share.start)


def _requests(pieces: list[Piece], order: np.ndarray, rows: int) -> list[Request]:
    places = np.full(rows, -1)
    places[order] = np.arange(len(order))
    requests: list[Request] = []
    ends = np.cumsum([piece.rows for piece in pieces])
    for piece, own in zip(pieces, np.split(places, ends[:-1]), strict=True):
        if len(order) == rows:
            requests.append((piece, None, own))
        elif len(wanted := np.flatnonzero(own >= 0)):
            requests.append((piece, wanted, own[wanted]))
    return requests


def _windows(files: list[TableFile], plan: Plan, size: int) -> Generator[list[Piece], None, None]:
    numbers = {file: number for number, file in enumerate(files)}
    window, used = [], 0

    def in_order(piece: Piece) -> tuple[int, int]:
        # As segments need. Data that fits one window then shuffles alike in every format.
        return numbers[piece.file], piece.first

    with closing(_mixed(files, plan.rng(0)) if plan.shuffle else _ordered(files)) as pieces:
        for piece in pieces:
            window.append(piece)
            if (used := used + piece.size) >= (size if plan.shuffle else size // 8):
                yield sorted(window, key=in_order)
                window, used = [], 0
    if window:
        yield sorted(window, key=in_order)


def _ordered(files: list[TableFile]) -> Generator[Piece, None, None]:
    for file in files:
        yield from file.pieces()
        for segment in file.segments():
            yield from segment.pieces


def _mixed(files: list[TableFile], rng: np.random.Generator) -> Generator[Piece, None, None]:
    loose = [piece for file in files for piece in file.pieces()]
    segments = [segment for file in files for segment in file.segments()]
    scattered = (loose[number] for number in rng.permutation(len(loose)))
    streams = [(scattered, sum(piece.size for piece in loose))]
    streams += [
        (segments[number].pieces, segments[number].size)
        for number in rng.permutation(len(segments))
    ]
    return interleave(streams, _OPEN_RUNS, rng)
