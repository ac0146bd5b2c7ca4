"""Slots that hold any number of ids per row."""

from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """The ids of a batch laid end to end, row by row and, within a row, slot by slot.

    Both fields are int64: numpy arrays in a reader, tensors in a model. Ids of 2**63 and more keep
    their bits, and so read as negative.

    It is one field: of arrays in memory, of a batch, or of a dataset's row, whose `lengths` is
    [slots] or a number.

    Attributes:
        ids: all ids, as [total].
        lengths: how many belong to each row and slot, as [rows, slots], or [rows] for one slot.

    Example:
        Ragged(np.array([7, 3, 9, 8]), np.array([[1, 2], [1, 0]]))  # [7], [3, 9]; then [8], []
    """

    ids: Any
    lengths: Any
