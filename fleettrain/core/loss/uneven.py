"""A loss that adds up means over different things, such as clicks and the sales among them."""

import math
from typing import Any

from fleettrain.core.gathering import MicroBatch
from fleettrain.core.loss.sample_weight import SampleWeight
from fleettrain.core.loss.step_output import StepOutput
from fleettrain.core.loss.terms import Terms, total
from fleettrain.distributed.rows import RowExchange

_TASK = RowExchange("values", "a loss with several means", optional=True)


def evened_out(
    outcome: StepOutput, terms: Terms, counts: list[Any], weights: SampleWeight | None
) -> StepOutput | None:
    """Scale each mean, so that the ranks' losses, averaged by `weight`, are that of one process.

    The ranks tell each other their `counts`. None if they cannot, or have not the same means.
    """
    scope = MicroBatch.current
    if scope is None or scope.refusal:
        return None
    numbers = [float(count) for count in counts]
    own = [float(outcome.weight) or sum(numbers), *numbers]
    _, ranks = scope.group.with_rows(_TASK, scope.rows, own)
    if any(len(rank) != len(own) for rank in ranks):
        return None
    share, *shares = (a and a / sum(b) for a, b in zip(own, zip(*ranks, strict=True), strict=True))
    outcome = outcome._replace(weight=own[0])
    if all(math.isclose(each, share) for each in shares):
        return outcome
    means = [term for term in terms if term.kind == "mean"]
    scaled = [
        term.then(lambda value, factor=each / share: value * factor)  # type: ignore[misc]
        for term, each in zip(means, shares, strict=True)
        if each  # a mean over nothing may be NaN
    ]
    constants = [term for term in terms if term.kind == "constant"]
    return outcome._replace(loss=total((*scaled, *constants), weights))
