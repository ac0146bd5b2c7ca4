"""Labels in the type and the shape that a loss needs, where there is no doubt about those."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import paddle

from fleettrain.compat.operations import TENSORS
from fleettrain.core.loss.default import INTEGERS, PADDING
from fleettrain.errors import DataError

_OF_CHANCES = ("bce", "binarycrossentropy", "sigmoidfocal")
_OF_FLOATS = (*_OF_CHANCES, "mse", "l1", "smoothl1")
_OF_CLASSES = ("crossentropy", "nll")


def as_column(label: Any, output: Any) -> Any:
    """Match [rows] and [rows, 1], which a loss would silently broadcast to [rows, rows]."""
    if isinstance(label, Mapping) and isinstance(output, Mapping):
        return {key: as_column(value, output.get(key)) for key, value in label.items()}
    if type(label) in (tuple, list) and isinstance(output, tuple | list):
        return type(label)(map(as_column, label, output)) if len(label) == len(output) else label
    shapes = [tuple(getattr(value, "shape", ())[1:]) for value in (label, output)]
    if shapes == [(), (1,)] and getattr(label, "ndim", 0) == 1:
        return label.unsqueeze(1)
    return label.squeeze(1) if shapes == [(1,), ()] and getattr(output, "ndim", 0) == 1 else label


def spare_axis(first: Any, second: Any) -> int | None:
    """The axis of length 1, such as a mask's channel, that one shape has and the other lacks."""
    if abs(len(first) - len(second)) != 1:
        return None
    short, long = sorted((list(first), list(second)), key=len)
    axes = (1, len(short)) if len(short) > 1 else ()
    return next((n for n in axes if long[1:] == [*short[1:n], 1, *short[n:]]), None)


class PaddleLabels:
    """For Paddle's own losses, which refuse clicks as integers, and masks as a PNG has them."""

    def __init__(self, name: str) -> None:
        self._of_floats, self._unchecked = name.startswith(_OF_FLOATS), name.startswith(_OF_CHANCES)

    @classmethod
    def of(cls, function: Any) -> "PaddleLabels | None":
        """None for any other loss, which gets its labels as they are."""
        function = function.func if isinstance(function, partial) else function
        name = getattr(function, "__name__", type(function).__name__).lower().replace("_", "")
        is_paddles = str(getattr(function, "__module__", "")).startswith("paddle.nn.")
        return cls(name) if is_paddles and name.startswith((*_OF_FLOATS, *_OF_CLASSES)) else None

    def __call__(self, label: Any, output: Any) -> Any:
        if not (isinstance(label, TENSORS) and isinstance(output, TENSORS)):
            return label
        if not self._of_floats:
            return label.astype("int64") if label.dtype in INTEGERS[1:] else label
        label = label.astype(output.dtype) if label.dtype in INTEGERS else label
        if (axis := spare_axis(label.shape, output.shape)) is not None:
            label = label.unsqueeze(axis) if label.ndim < output.ndim else label.squeeze(axis)
        # Labels of another shape are likely class numbers, for which "convert them" is bad advice.
        if self._unchecked and isinstance(label, paddle.Tensor) and label.shape == output.shape:
            self._check_range(label.numpy())
        return label

    def _check_range(self, values: Any) -> None:
        """Reading waits for the device, so this ends with the first label that is not 0."""
        values = values[values != PADDING]
        self._unchecked = not values.any()
        if (wrong := values[(values < 0) | (values > 1)]).size:
            self._unchecked = True
            raise DataError(
                f"binary cross-entropy needs labels from 0 to 1, but one is {wrong[0]:g}. Convert "
                "them, as with label > 0; to leave some out, mask them in a loss of your own"
            )
