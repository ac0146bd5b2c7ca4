"""Trees that travel between ranks in pieces, with no packed copy on either side."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fleettrain.compat.distributed import PIECE
from fleettrain.utils import tree

#: Fills in place, on every rank, an int64 array in which each byte is set by one rank at most.
Spread = Callable[[np.ndarray], None]


class Message:
    """A tree as a `head` that describes it, and its `arrays`, which stay where they are."""

    def __init__(self, value: Any) -> None:
        structure, arrays = tree.split({"tree": value})
        for name, array in arrays.items():
            if array.dtype.kind not in "biufc":
                raise TypeError(f"cannot send the {array.dtype} array at {name!r}: use numbers")
        layout = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
        self.head = np.frombuffer(json.dumps([structure, layout]).encode(), np.uint8)
        self.arrays = list(arrays.values())


def deliver(
    own: Message | None, rank: int, heads: Sequence[int], spread: Spread, keep: bool = True
) -> list[Any]:
    """On every rank: the trees of those ranks whose head, by its length in `heads`, is not empty.

    A sole sender that has no use for a copy of its own tree does not `keep` any.
    """
    texts = [np.empty(length, np.uint8) for length in heads]
    _stream([own.head] if own else [], sum(heads[:rank]), texts, sum(heads), spread)
    described = [json.loads(text.tobytes() or "[null, {}]") for text in texts]
    sizes = [sum(_size(*each) for each in layout.values()) for _, layout in described]
    found = [
        (structure, {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()})
        for structure, layout in described
        if structure and keep
    ]
    targets = [array for _, arrays in found for array in arrays.values()]
    _stream(own.arrays if own else [], sum(sizes[:rank]), targets, sum(sizes), spread)
    return [tree.join(*each)["tree"] for each in found]


def _size(dtype: str, shape: list[int]) -> int:
    return np.dtype(dtype).itemsize * int(np.prod(shape, dtype=np.int64))


def _stream(
    sources: list[np.ndarray], start: int, targets: list[np.ndarray], total: int, spread: Spread
) -> None:
    """Of `total` bytes, this rank has `sources` from `start` on. All go into `targets`."""
    sent, received = _by_piece(sources, start), _by_piece(targets, 0)
    for index, begin in enumerate(range(0, total, PIECE)):
        words = np.zeros(-(-min(PIECE, total - begin) // 8), np.int64)
        piece = words.view(np.uint8)
        for place, part in sent[index]:
            piece[place] = part
        spread(words)
        for place, part in received[index]:
            part[:] = piece[place]


def _by_piece(arrays: list[np.ndarray], start: int) -> dict[int, list[tuple[slice, np.ndarray]]]:
    """Views of the bytes of `arrays`, laid end to end from `start`, and the place of each."""
    parts = defaultdict(list)
    for array in arrays:
        rest = array.reshape(-1).view(np.uint8)
        while len(rest):
            index, offset = divmod(start, PIECE)
            part, rest = rest[: PIECE - offset], rest[PIECE - offset :]
            parts[index].append((slice(offset, offset + len(part)), part))
            start += len(part)
    return parts
