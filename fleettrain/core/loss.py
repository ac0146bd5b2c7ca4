"""From a model's output and the label to the loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle

from fleettrain.compat.tensors import mean_cross_entropy
from fleettrain.errors import ConfigError, DataError
from fleettrain.utils import tree

_INTEGERS = (paddle.int64, paddle.int32, paddle.int16, paddle.int8, paddle.uint8, paddle.bool)
_IGNORED = -100  # the label that Paddle's cross-entropy skips


class StepOutput(NamedTuple):
    """What one forward pass gave."""

    loss: paddle.Tensor  # a mean
    output: Any = None
    label: Any = None
    weight: Any = None  # what the mean is over, where that is not the rows


def describe(value: Any) -> str:
    """The types and shapes in a tree of tensors, for messages."""
    return ", ".join(
        f"{str(leaf.dtype).rpartition('.')[2].lower()} {list(leaf.shape)}"
        if hasattr(leaf, "shape")
        else type(leaf).__name__
        for leaf in tree.leaves(value)
    )


class Loss:
    """The script's loss, the model's own, or cross-entropy. Without one, `training_step` has it."""

    #: Whether the loss is a sum over rows, so that batches add up and are not averaged.
    summed = False

    def __init__(self, function: Callable[..., Any] | None, in_step: bool) -> None:
        self.function, self.in_step = function, in_step
        self._checked = False

    @property
    def is_default(self) -> bool:
        return self.function is None and not self.in_step

    def describe(self) -> str:
        """A few words for the summary."""
        if self.in_step or self.function is None:
            return "from training_step" if self.in_step else "cross-entropy"
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def of_step(self, result: Any, sample_weight: Any = None) -> StepOutput:
        """Read what a `training_step` returned."""
        return _outcome(result, None, None)

    def __call__(self, output: Any, label: Any, sample_weight: Any = None) -> StepOutput:
        if self.function is None:
            return StepOutput(self._cross_entropy(output, label), output, label)
        label = _as_column(label, output)
        try:
            result = self.function(output, label)
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(
                f"the loss failed on an output of {describe(output)} and a label of "
                f"{describe(label)}. Check that the label has the shape, type and range that "
                f"the loss expects. The loss said: {error}"
            ) from error
        return _outcome(result, output, label)

    def _cross_entropy(self, output: Any, label: Any) -> paddle.Tensor:
        # Reading the labels waits for the device, so later batches are checked only on failure.
        if not self._checked and paddle.in_dynamic_mode():
            _check_classes(output, label)
            self._checked = True
        classes = label if label.dtype == paddle.int64 else label.astype("int64")
        try:
            return mean_cross_entropy(
                output, classes if classes.ndim == output.ndim else classes.unsqueeze(-1)
            )
        except (ValueError, IndexError):
            _check_classes(output, label)
            raise


def _as_column(label: Any, output: Any) -> Any:
    """Match [rows] and [rows, 1], which a loss would silently broadcast to [rows, rows]."""
    shapes = [tuple(getattr(value, "shape", ())[1:]) for value in (label, output)]
    if shapes == [(), (1,)] and getattr(label, "ndim", 0) == 1:
        return label.unsqueeze(1)
    return label.squeeze(1) if shapes == [(1,), ()] and getattr(output, "ndim", 0) == 1 else label


def _check_classes(output: Any, label: Any) -> None:
    tensors = isinstance(output, paddle.Tensor) and isinstance(label, paddle.Tensor)
    if not tensors or label.dtype not in _INTEGERS or output.ndim < 2 or output.shape[-1] < 2:
        raise ConfigError(
            "pass loss= to the Trainer. The default, cross-entropy, needs integer labels and two "
            f"or more output columns, but the output is {describe(output)} and the label is "
            f"{describe(label)}"
        )
    if label.shape not in (output.shape[:-1], [*output.shape[:-1], 1]):
        raise DataError(
            f"an output of shape {list(output.shape)} needs labels of shape "
            f"{list(output.shape[:-1])}, not {list(label.shape)}. Give class numbers rather than "
            "one-hot rows, or pass loss="
        )
    classes, values = output.shape[-1], label.numpy()
    wrong = values[((values < 0) | (values >= classes)) & (values != _IGNORED)]
    if wrong.size:
        raise DataError(
            f"the label {wrong[0]} is outside the model's {classes} classes. Number the labels "
            f"from 0 to {classes - 1}, or give the model more output columns (num_classes=)"
        )


def _outcome(result: Any, output: Any, label: Any) -> StepOutput:
    """Read what a loss or a `training_step` returned: the loss, or a dict of its fields."""
    fields = result if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in fields or not set(fields) <= set(StepOutput._fields):
        raise ConfigError(
            "a step's dict needs 'loss' and may hold 'weight', 'output' and 'label', "
            f"but this one holds {list(fields)}"
        )
    outcome = StepOutput(**{"output": output, "label": label, **fields})
    if not hasattr(outcome.loss, "shape") or any(size != 1 for size in outcome.loss.shape):
        raise ConfigError(
            f"the loss must be a tensor with one value, the mean, not {describe(outcome.loss)}"
        )
    return outcome
