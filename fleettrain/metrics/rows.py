"""Outputs and labels that are kept on the host: joining them, and cutting them up."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fleettrain.utils import tree

#: The output, the label and the sample weights or None, as trees of arrays.
Kept = tuple[Any, Any, Any]


def arrays(kept: Any) -> list[Any]:
    """The leaves that hold something."""
    return [leaf for leaf in tree.leaves(kept) if leaf is not None]


def count(kept: Kept) -> int:
    """The number of rows, or 0 if the leaves have no first axis in common."""
    lengths = {len(a) if isinstance(a, np.ndarray) and a.ndim else 0 for a in arrays(kept)}
    return lengths.pop() if len(lengths) == 1 else 0


def size(kept: Kept) -> int:
    """The number of values."""
    return sum(array.size for array in arrays(kept))


def take(kept: Kept, rows: Any) -> Kept:
    """Some of the rows."""
    return tree.map_leaves(lambda array: None if array is None else array[rows], kept)


def joined(batches: Iterable[Kept]) -> list[Kept]:
    """As few batches as the shapes allow, as batches may be padded to different lengths."""
    groups: dict[Any, list[Kept]] = {}
    for kept in batches:
        groups.setdefault(tuple(array.shape[1:] for array in arrays(kept)), []).append(kept)
    return [
        tree.map_leaves(lambda *each: None if each[0] is None else np.concatenate(each), *group)
        if len(group) > 1
        else group[0]
        for group in groups.values()
    ]


def label_shape(kept: Kept) -> tuple[int, ...]:
    """The shape of one row's first label."""
    return next((array.shape[1:] for array in arrays(kept[1])), ())


def as_elements(kept: Kept, axes: int) -> Kept:
    """A row for each token or pixel: the label's first `axes` axes after the rows become 1."""
    sizes = label_shape(kept)[:axes]

    def split(array: Any) -> Any:
        if array is None:
            return None
        for start in 1, 2:  # classes may come before the pixels
            end = start + len(sizes)
            if array.shape[start:end] == sizes:
                moved = np.moveaxis(array, range(start, end), range(1, 1 + len(sizes)))
                return moved.reshape(
                    -1, *array.shape[1:start], *[1] * len(sizes), *array.shape[end:]
                )
        return array.repeat(math.prod(sizes), 0)

    return tree.map_leaves(split, kept)
