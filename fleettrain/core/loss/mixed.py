"""The loss of rows that are each a mix of two."""

from typing import Any, NamedTuple

from fleettrain.core.loss.loss import Loss
from fleettrain.core.loss.sample_weight import nonzero
from fleettrain.core.loss.step_output import StepOutput


class Mixed(NamedTuple):
    """Stands in a batch for the labels of mixed rows."""

    own: Any
    other: Any
    other_weight: Any  # the `sample_weight` of the other rows, or None
    share: Any  # of the own labels; the same for each row


def mixed_loss(loss: Loss, output: Any, label: Mixed, sample_weight: Any) -> StepOutput:
    """The mix of the losses against both labels, so that no loss has to take soft ones."""
    own = loss(output, label.own, sample_weight)
    other = loss(output, label.other, label.other_weight)
    share = label.share[0].astype(own.loss.dtype)
    if loss.summed or (own.weight is None and other.weight is None):
        return own._replace(loss=share * own.loss + (1 - share) * other.loss)

    def count(outcome: StepOutput) -> Any:
        weight = label.share.shape[0] if outcome.weight is None else outcome.weight
        return weight.astype(share.dtype) if hasattr(weight, "stop_gradient") else float(weight)

    first, second = share * count(own), (1 - share) * count(other)
    weight = first + second
    total = first * own.loss + second * other.loss
    return own._replace(loss=total / nonzero(weight).astype(total.dtype), weight=weight)
