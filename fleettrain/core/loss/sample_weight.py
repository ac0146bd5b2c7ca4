"""The weights of a batch's rows, or of its labels."""

import math
from functools import cached_property
from typing import Any

import paddle

from fleettrain.compat.operations import shape_of
from fleettrain.errors import DataError


def nonzero(divisor: Any) -> Any:
    """`divisor`, with one in place of zero: an empty mean is then 0, and its gradient too."""
    return divisor + (divisor == 0).astype(divisor.dtype)


def broadcasts(weights: tuple[int, ...], values: tuple[int, ...]) -> bool:
    """Whether the shape `weights` has the rows of `values`, and spreads over their other axes."""
    if len(weights) != len(values) or weights[:1] != values[:1]:
        return False
    return all(own in (1, size) for own, size in zip(weights, values, strict=True))


def aligned(weights: tuple[int, ...], values: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape in which `values` have one row for each weight, or None if they have none."""
    own, theirs = ([size for size in shape if size != 1] for shape in (weights, values))
    count = math.prod(own)
    # Flattening keeps the order of the rows; putting time first does not.
    flattened = bool(theirs) and theirs[0] % count == 0 and theirs[1:2] != own[:1]
    return (count, -1) if -1 not in theirs and (theirs[: len(own)] == own or flattened) else None


class SampleWeight:
    """Multiplies per-row or per-label values by their weights.

    Args:
        tensor: one weight for each row, or for each label.
        selected: whether a mask has picked values, so that their places no longer tell their rows.
    """

    def __init__(self, tensor: Any, selected: bool = False) -> None:
        self._tensor, self._selected = tensor.astype("float32"), selected
        self._shape = shape_of(tensor)

    @cached_property
    def mean(self) -> Any:
        """The mean weight."""
        return self._tensor.mean()

    def times(self, values: Any) -> Any:
        """`values`, each times the weight of its row."""
        shape = shape_of(values)
        if values.dtype != paddle.float64:
            values = values.astype("float32")
        weights = self._tensor.astype(values.dtype)
        if broadcasts(self._shape, shape):
            return values * weights
        rows = aligned(self._shape, shape)
        if rows is None or (self._selected and shape[0] != self._shape[0]):
            raise DataError(
                f"a sample_weight of shape {list(self._shape)} does not fit the loss's values of "
                f"shape {list(shape)}. Keep the rows on the first axis, and multiply by a mask "
                "rather than index with it; or weigh the rows yourself, in a loss that takes an "
                "argument named sample_weight or a training_step that reads that key"
            )
        return (values.reshape(list(rows)) * weights.reshape([-1, 1])).reshape(list(shape))


class NotingBatch(dict[str, Any]):
    """A batch that notes whether a `training_step` asks for its weights."""

    asked = False

    def __getitem__(self, key: str) -> Any:
        self.asked |= key == "sample_weight"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked |= key == "sample_weight"
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.asked |= key == "sample_weight"
        return super().pop(key, *default)
