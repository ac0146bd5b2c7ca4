"""What the forward computation of one micro-batch gives."""

import difflib
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import paddle

from fleettrain.errors import ConfigError
from fleettrain.utils import tree

_KEYS = ("loss", "weight", "output", "label")


class StepOutput(NamedTuple):
    """The loss of one micro-batch, and what the metrics need."""

    loss: Any  # a mean, unless the `Loss` is summed; None if a step has left it out
    output: Any = None
    label: Any = None
    weight: Any = None  # what the mean is over, where that is not the rows
    sample_weight: Any = None
    parts: Any = None  # in evaluation, (value, weight) of each mean in a loss that has several
    scalars: dict[str, Any] = {}  # further single values, to be averaged like the loss
    counts: dict[str, Any] = {}  # for those that are a mean of their own, what that is over


def describe(value: Any) -> str:
    """The types and shapes in a tree of tensors, for messages."""
    return ", ".join(
        f"{str(leaf.dtype).rpartition('.')[2].lower()} {list(leaf.shape)}"
        if hasattr(leaf, "shape")
        else type(leaf).__name__
        for leaf in tree.leaves(value)
    )


def is_scalar(value: Any) -> bool:
    """Whether `value` is a number, or a tensor or an array with one value."""
    shape = getattr(value, "shape", None)
    return isinstance(value, Real) if shape is None else all(size == 1 for size in shape)


def read_result(
    result: Any, output: Any, label: Any, sample_weight: Any, needs_loss: bool = True
) -> StepOutput:
    """Read what a loss or a step returned: the loss, or a dict of its fields."""
    fields = result if isinstance(result, Mapping) else {"loss": result}
    scalars = {key: _scalar(key, fields) for key in fields if key not in _KEYS}
    if "loss" not in fields and needs_loss:
        raise ConfigError(
            f"a step's dict needs 'loss', but this one holds {list(fields)}. "
            "Return the loss under that key"
        )
    loss = fields.get("loss")
    if "loss" in fields and not (hasattr(loss, "shape") and is_scalar(loss)):
        raise ConfigError(
            f"the loss must be a tensor with one value, the mean, not {describe(loss)}"
            + (
                ". Return a dict for further values, as in {'loss': loss, 'output': logits}. To "
                "have several losses added up, a loss function returns them as a list"
            )
            * isinstance(loss, tuple | list)
        )
    output, label = fields.get("output", output), fields.get("label", label)
    return StepOutput(loss, output, label, fields.get("weight"), sample_weight, None, scalars)


def _scalar(key: Any, fields: Mapping[Any, Any]) -> Any:
    value = fields[key]
    meant = [name for name in _KEYS if name not in fields and _misspells(str(key).lower(), name)]
    if meant or not (isinstance(key, str) and is_scalar(value)):
        raise ConfigError(
            "a step's dict needs 'loss' and may hold 'weight', 'output' and 'label', and further "
            f"single values to log, but this one holds {key!r}: {describe(value)}. "
            + (f"Did you mean {meant[0]!r}?" if meant else "Take its mean, or leave it out")
        )
    if isinstance(value, paddle.Tensor) and paddle.in_dynamic_mode():
        return value.detach()
    return value if hasattr(value, "stop_gradient") else float(getattr(value, "flat", [value])[0])


def _misspells(key: str, name: str) -> bool:
    """As `outputs`, `lable` and `wieght` do, but not `loss_a`, `loss2` or `height`."""
    if key[:1] != name[0] or not key.isalpha() or abs(len(key) - len(name)) > 2:
        return False
    close = difflib.SequenceMatcher(None, key, name).ratio() >= 0.8
    return close or sorted(key) == sorted(name)
