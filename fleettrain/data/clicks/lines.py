"""The order of an epoch: files are cut into blocks, and blocks are mixed into windows of lines.

Nothing here knows the rank or the batch size, so every rank finds the same order.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from fleettrain.data.clicks.native import (
    COMMA,
    NEWLINE,
    PADDING,
    RETURN,
    SEMICOLON,
    SPACE,
    byte,
    helper,
    is_space,
    kernel,
    memchr,
    memcpy,
    preload,
    word,
)
from fleettrain.data.files import MAX_LINE_BYTES, TextFile
from fleettrain.data.mixing import interleave
from fleettrain.data.plan import Plan
from fleettrain.data.remote import RemoteFile

START, END, FILE, OFFSET = range(4)  # the columns of a span
_BLOCKS_PER_WINDOW = 256
_OPEN_GZIP_FILES = 16
_REQUESTS = 16  # for blocks of remote files, at a time
_GZIP_RATIO = 3  # typical of click logs; it only balances gzipped files against plain ones

Blocks = Generator[tuple[int, int, bytes], None, None]  # file number, offset, whole lines


class Lines(NamedTuple):
    """References to lines, and the memory that they point into."""

    spans: (
        np.ndarray
    )  # [lines, 4]: the addresses of the start and the newline, the file, the offset
    memory: object

    def copy(self) -> "Lines":
        """These lines in memory of their own, to outlive their window."""
        spans = self.spans.copy()
        text = np.empty((spans[:, END] - spans[:, START] + 1).sum() + PADDING, np.uint8)
        _move(spans, text.ctypes.data)
        return Lines(spans, text)


def windows(files: Sequence[TextFile], plan: Plan, size: int) -> Generator[Lines, None, None]:
    """Yield the epoch's lines, about `size` bytes at a time. Each window overwrites the last."""
    block_size = min(max(size // _BLOCKS_PER_WINDOW, 64), MAX_LINE_BYTES)
    if plan.shuffle:
        blocks = _mixed_blocks(files, block_size, plan.rng(0))
    else:
        blocks = _ordered_blocks(files, range(len(files)), block_size)
        size //= 16  # nothing to mix, so stay in the cache
    text = np.empty(size + block_size + MAX_LINE_BYTES + 1 + PADDING, np.uint8)
    spans, rng = np.empty((0, 4), np.int64), plan.rng()
    with closing(blocks):
        while placed := _fill(text, size, blocks):
            # In file order, so that data which fits one window shuffles alike however it is saved.
            table = np.array(sorted(placed, key=lambda block: block[FILE:]), np.int64)
            while (count := _find_lines(table, spans)) > len(spans):
                spans = np.empty((count + count // 8, 4), np.int64)
            order = rng.permutation(count) if plan.shuffle else np.arange(count)
            yield Lines(spans.take(order, axis=0), text)


def _fill(text: np.ndarray, size: int, blocks: Blocks) -> list[tuple[int, int, int, int]]:
    """Copy blocks into `text` until it holds `size` bytes, and return their spans."""
    placed, used, address, view = [], 0, text.ctypes.data, text.data
    for file, offset, block in blocks:
        end = used + len(block)
        view[used:end] = block
        view[end] = NEWLINE
        placed.append((address + used, address + end, file, offset))
        used = end + 1
        if used >= size:
            break
    return placed


def _ordered_blocks(files: Sequence[TextFile], numbers: Sequence[int], size: int) -> Blocks:
    for number in numbers:
        with closing(files[number].blocks(size)) as blocks:
            for offset, text in blocks:
                yield number, offset, text


def _scattered_blocks(
    files: Sequence[TextFile], counts: list[int], size: int, rng: np.random.Generator
) -> Blocks:
    """`counts` blocks of each file, all in one random order."""
    firsts = np.cumsum([0, *counts])

    def read(block: int) -> tuple[int, int, bytes]:
        number = int(firsts.searchsorted(block, side="right")) - 1
        return number, *files[number].block(int(block - firsts[number]) * size, size)

    order = rng.permutation(firsts[-1])
    if not any(isinstance(file.path, RemoteFile) for file in files):
        yield from map(read, order)
        return
    with ThreadPoolExecutor(_REQUESTS) as pool:  # a request mostly waits
        for first in range(0, len(order), _REQUESTS):
            yield from pool.map(read, order[first : first + _REQUESTS])


def _mixed_blocks(files: Sequence[TextFile], size: int, rng: np.random.Generator) -> Blocks:
    """Draw from the plain files and from several gzipped ones at once, each by its size."""
    counts = [0 if file.gzipped else -(-file.size() // size) for file in files]
    streams = [(_scattered_blocks(files, counts, size, rng), sum(counts) * size)]
    for number in rng.permutation(len(files)).tolist():
        if files[number].gzipped:
            weight = files[number].size() * _GZIP_RATIO
            streams.append((_ordered_blocks(files, [number], size), weight))
    return interleave(streams, _OPEN_GZIP_FILES, rng)


@helper
def bounds(spans: np.ndarray, row: int) -> tuple[int, int]:
    """Where a line starts and ends. Shuffled lines lie far apart, so the next one is preloaded."""
    if row + 1 < len(spans):
        start, end = spans[row + 1, START], spans[row + 1, END]
        for address in range(start, min(end + 64, start + 1024), 64):  # the processor does the rest
            preload(address)
    return spans[row, START], spans[row, END]


@kernel
def _find_lines(blocks: np.ndarray, spans: np.ndarray) -> int:
    """Count the lines that are not blank, and note as many as `spans` has room for."""
    count = 0
    for block in range(len(blocks)):
        start = blocks[block, START]
        while start < blocks[block, END]:
            end = memchr(start, NEWLINE, blocks[block, END] + 1 - start)
            following = end + 1
            if word(start) & 0xFFFFFF == 0xBFBBEF:  # joined files have a BOM on later lines too
                start += 3
            while end > start and (byte(end - 1) == RETURN or byte(end - 1) == SPACE):
                end -= 1
            memcpy(end, following - 1, end < following - 1)  # the newline moves up to the new end
            at = start
            while is_space(at) or byte(at) == COMMA or byte(at) == SEMICOLON or byte(at) == RETURN:
                at += 1
            if at < end:
                if count < len(spans):
                    spans[count, START] = start
                    spans[count, END] = end
                    spans[count, FILE] = blocks[block, FILE]
                    spans[count, OFFSET] = blocks[block, OFFSET] + start - blocks[block, START]
                count += 1
            start = following
    return count


@kernel
def _move(spans: np.ndarray, address: int) -> None:
    for row in range(len(spans)):
        length = spans[row, END] - spans[row, START]
        memcpy(address, spans[row, START], length + 1)
        spans[row, START] = address
        spans[row, END] = address + length
        address += length + 1
