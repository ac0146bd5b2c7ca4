"""Slots that hold any number of ids per row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fleettrain.errors import DataError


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

    def pick(self, slots: int | slice | Sequence[int]) -> "Ragged":
        """Some of the slots, as `ids[:, slots]` would give them from a matrix.

        Args:
            slots: a slot's number, which gives lengths of [rows]; or a slice or a list of numbers.
        """
        chosen = _chosen(list(self.lengths.shape), slots)
        if isinstance(self.lengths, np.ndarray):
            ids, lengths = _picked(self.ids, self.lengths, chosen)
        else:
            ids, lengths = _for_tensors().picked(self.ids, self.lengths, chosen, _picked)
        return Ragged(ids, lengths.squeeze(1) if isinstance(slots, (int, np.integer)) else lengths)

    def mask(self) -> Any:
        """Where `padded` has an id: bool `[*lengths.shape, longest]`. `longest` is at least 1."""
        if isinstance(self.lengths, np.ndarray):
            return np.arange(self.lengths.max(initial=1)) < self.lengths[..., None]
        return _for_tensors().mask_of(self.lengths)

    def padded(self) -> Any:
        """The ids as `[*lengths.shape, longest]`, with zeros after the end of each list."""
        if isinstance(self.lengths, np.ndarray):
            mask = self.mask()
            ids = np.zeros(mask.shape, self.ids.dtype)
            ids[mask] = self.ids
            return ids
        return _for_tensors().padded(self.ids, self.lengths)


def _for_tensors() -> Any:
    from fleettrain.core import ragged_tensors

    return ragged_tensors


def _chosen(shape: list[int], slots: Any) -> list[int]:
    if len(shape) != 2:
        raise DataError(
            f"To pick slots, a Ragged needs lengths of [rows, slots], not {shape}. "
            "Give lengths a column for each slot."
        )
    try:
        chosen = np.arange(shape[1])[slots if isinstance(slots, slice) else np.array(slots)]
    except IndexError:
        chosen = np.arange(0)
    if not chosen.size:
        raise DataError(
            f"Cannot pick {slots!r} from a Ragged with slots 0 to {shape[1] - 1}. "
            "Pick within that range."
        )
    return chosen.reshape(-1).tolist()


def _picked(ids: np.ndarray, lengths: np.ndarray, slots: list[int]) -> tuple[Any, Any]:
    ends = lengths.cumsum().reshape(lengths.shape)
    if lengths.size and ends[-1, -1] != ids.size:
        raise DataError(
            f"A Ragged's lengths do not add up to its {ids.size} ids. "
            "Count the ids of each row and slot in lengths."
        )
    kept = lengths.take(slots, 1)
    shifts = np.repeat(ends.take(slots, 1).reshape(-1) - kept.cumsum(), kept.reshape(-1))
    return ids.reshape(-1)[shifts + np.arange(len(shifts))], kept
