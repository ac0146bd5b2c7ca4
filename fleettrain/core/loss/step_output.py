"""What the forward computation of one micro-batch gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fleettrain.errors import ConfigError
from fleettrain.utils import tree


class StepOutput(NamedTuple):
    """The loss of one micro-batch, and what the metrics need."""

    loss: Any  # a mean, unless the `Loss` is summed
    output: Any = None
    label: Any = None
    weight: Any = None  # what the mean is over, where that is not the rows
    sample_weight: Any = None
    parts: Any = None  # in evaluation, (value, weight) of each mean in a loss that has several


def describe(value: Any) -> str:
    """The types and shapes in a tree of tensors, for messages."""
    return ", ".join(
        f"{str(leaf.dtype).rpartition('.')[2].lower()} {list(leaf.shape)}"
        if hasattr(leaf, "shape")
        else type(leaf).__name__
        for leaf in tree.leaves(value)
    )


def read_result(result: Any, output: Any, label: Any, sample_weight: Any) -> StepOutput:
    """Read what a loss or a `training_step` returned: the loss, or a dict of its fields."""
    fields = result if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in fields or not set(fields) <= {"loss", "weight", "output", "label"}:
        raise ConfigError(
            "a step's dict needs 'loss' and may hold 'weight', 'output' and 'label', "
            f"but this one holds {list(fields)}"
        )
    outcome = StepOutput(
        **{"output": output, "label": label, **fields}, sample_weight=sample_weight
    )
    if not hasattr(outcome.loss, "shape") or any(size != 1 for size in outcome.loss.shape):
        raise ConfigError(
            f"the loss must be a tensor with one value, the mean, not {describe(outcome.loss)}"
        )
    return outcome
