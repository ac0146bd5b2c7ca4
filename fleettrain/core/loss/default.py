"""The default loss: cross-entropy, as a mean over the labels that are not padding."""

from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import cross_entropies, full_precision, mean_all
from fleettrain.core.loss.sample_weight import SampleWeight, nonzero
from fleettrain.core.loss.step_output import StepOutput, describe
from fleettrain.errors import ConfigError, DataError

INTEGERS = (paddle.int64, paddle.int32, paddle.int16, paddle.int8, paddle.uint8, paddle.bool)
PADDING = -100  # the label that Paddle's cross-entropy skips


def class_axis(output: Any, label: Any) -> int | None:
    """The axis of the shape `output` that the shape `label` lacks: the last, else the second."""
    output, label = list(output), list(label)
    if label in (output[:-1], [*output[:-1], 1]):
        return -1
    return 1 if label in ([*output[:1], *output[2:]], [*output[:1], 1, *output[2:]]) else None


class CrossEntropy:
    """Gives the `StepOutput` of logits, class numbers and any sample weights."""

    def __init__(self) -> None:
        #: The axis of the classes, once a batch has shown it.
        self.axis: int | None = None

    def __call__(self, output: Any, label: Any, sample_weight: Any) -> StepOutput:
        dynamic = paddle.in_dynamic_mode()
        # Reading the labels waits for the device, so later batches are checked only on failure.
        if self.axis is None:
            self.axis = _check(output, label)
        classes = label if label.dtype == paddle.int64 else label.astype("int64")
        if classes.ndim != output.ndim:
            classes = classes.unsqueeze(self.axis)
        try:
            losses = cross_entropies(output, classes, self.axis)
        except (ValueError, IndexError):
            _check(output, label)
            raise
        if dynamic and sample_weight is None and classes.place.is_cpu_place():
            values = classes.numpy()  # on the CPU a look costs less than the operations below
            count = np.count_nonzero(values != PADDING)
            loss = mean_all(losses) if count == values.size else losses.sum() / max(count, 1)
            return StepOutput(loss, output, label, None if count == len(values) else count)
        with full_precision():
            real = (classes != PADDING).astype("float32")
            if sample_weight is not None:
                weights = SampleWeight(sample_weight)
                losses, real = weights.times(losses), weights.times(real)
            elif losses.dtype in (paddle.float16, paddle.bfloat16):  # the sum could overflow
                losses = losses.astype("float32")
            weight = real.sum()
            loss = losses.sum() / nonzero(weight).astype(losses.dtype)
            return StepOutput(loss, output, label, weight, sample_weight)


def _check(output: Any, label: Any) -> int:
    """Refuse labels that do not fit the output, and return the axis of the classes."""
    tensors = isinstance(output, paddle.Tensor) and isinstance(label, paddle.Tensor)
    if isinstance(label, np.ndarray) and label.dtype.kind in "OSU":
        raise DataError(
            "the labels are text, and the loss needs class numbers. Number them, as with "
            "classes, y = numpy.unique(y, return_inverse=True)"
        )
    axis = class_axis(output.shape, label.shape) if tensors else None
    if (
        not tensors
        or label.dtype not in INTEGERS
        or output.ndim < 2
        or output.shape[axis or -1] < 2
    ):
        raise ConfigError(
            "pass loss= to the Trainer. The default, cross-entropy, needs integer labels and two "
            f"or more output columns, but the output is {describe(output)} and the label is "
            f"{describe(label)}"
        )
    if axis is None:
        raise DataError(
            f"an output of shape {list(output.shape)} needs labels of shape "
            f"{list(output.shape[:-1])}, not {list(label.shape)}. {_remedy(output, label)}"
        )
    classes, values = output.shape[axis], label.numpy()
    wrong = values[((values < 0) | (values >= classes)) & (values != PADDING)]
    if wrong.size:
        raise DataError(
            f"the label {wrong[0]} is outside the model's {classes} classes. Number the labels "
            f"from 0 to {classes - 1}, or give the model more output columns (num_classes=)"
            + (
                ". If it marks what to leave out, pass "
                f"loss=paddle.nn.CrossEntropyLoss(ignore_index={wrong[0]}, axis={axis})"
            )
            * (wrong[0] in (-1, 255))
        )
    return axis


def _remedy(output: Any, label: Any) -> str:
    if output.ndim == 3 and label.ndim == 1:
        return "Give a label for each token, as Texts(words=True) does, or an output for each row"
    if output.ndim == label.ndim == 2 and output.shape != label.shape:
        return "For a label on each token, the model needs such outputs, as Bert(task='tag') has"
    return "Give class numbers rather than one-hot rows, or pass loss="
