"""Slots that hold any number of ids per row."""

from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """The ids of a batch laid end to end, row by row and, within a row, slot by slot.

    Both fields are int64: numpy arrays in a reader, tensors in a model. Ids of 2**63 and more keep
    their bits, and so read as negative.
    """

    ids: Any  # [total]
    lengths: Any  # [rows, slots], or [rows] for one slot
