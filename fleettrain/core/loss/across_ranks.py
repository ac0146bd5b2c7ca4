"""The loss of a micro-batch whose rows have met, through `all_gather`, on all ranks."""

import math
from typing import Any

import paddle

from fleettrain.core.gathering import MicroBatch
from fleettrain.core.loss.sample_weight import SampleWeight
from fleettrain.core.loss.step_output import StepOutput
from fleettrain.core.loss.terms import Term, Terms, total
from fleettrain.distributed.rows import RowExchange
from fleettrain.errors import ConfigError
from fleettrain.utils import tree

_TASK = RowExchange("values", "the loss of a step that calls all_gather")


def across_ranks(
    scope: MicroBatch, outcome: StepOutput, terms: Terms | None, weights: SampleWeight | None = None
) -> StepOutput:
    """Rewrite the loss, so that its mean over the ranks, by their rows, is that of one process.

    A term with the same value on every rank is over the gathered rows, and stays. Any other is this
    rank's part of a mean or of a sum. `terms` is None if the loss could not be taken apart.
    """
    scope.closed = True
    if weights:
        lengths = {term.shape[:1] for term in terms or () if term.kind != "constant"}
        if terms is None or lengths != {(scope.rows,)}:
            raise ConfigError(
                "sample_weight cannot weigh a loss over gathered rows. Read batch['sample_weight'] "
                "in training_step, gather it too, and weigh the rows yourself"
            )
        outcome = outcome._replace(loss=total(terms, weights))
    elif outcome.weight is not None:
        terms = (as_mean(outcome, scope.rows),)
    if scope.group.size > 1 or outcome.weight is not None:
        outcome = _rewritten(scope, outcome, terms or (), weights)
    if scope.link is not None:
        outcome = outcome._replace(loss=outcome.loss + scope.link.astype(outcome.loss.dtype))
    return outcome._replace(weight=None)


def as_mean(outcome: StepOutput, rows: int) -> Term:
    """The whole loss as one term."""
    count = rows if outcome.weight is None else outcome.weight
    return Term("mean", lambda _: outcome.loss, lambda _: count)


def _rewritten(
    scope: MicroBatch, outcome: StepOutput, terms: Terms, weights: SampleWeight | None
) -> StepOutput:
    values = [term.value(weights) for term in terms]
    own = [
        (term.kind, float(value), float(term.count(weights) if term.kind == "mean" else 1))
        for term, value in zip(terms, values, strict=True)
    ]
    counts, views = scope.group.with_rows(_TASK, scope.rows, (float(outcome.loss), own))
    losses, ranks = zip(*views, strict=True)
    if _alike(losses) and all(count for rank in ranks for *_, count in rank):
        return _own_rows(outcome, counts, scope.group.rank) if len(ranks) > 1 else outcome
    kinds = {tuple(kind for kind, *_ in rank) for rank in ranks}
    others = [[value for kind, value, _ in rank if kind == "other"] for rank in ranks]
    mismatched = len(kinds) > 1 and any({"sum", "other"} & set(each) for each in kinds)
    if () in kinds or mismatched or not all(map(_alike, zip(*others, strict=True))):
        if not all(map(math.isfinite, losses)):
            return outcome  # which is reported as it is in one process
        raise ConfigError(
            "a step that calls all_gather has another loss on each rank, which is no mean or sum "
            "over that rank's rows, as far as can be seen. Compute the loss from gathered tensors "
            "alone, or return {'loss': loss, 'weight': count}, with what it is a mean over"
        )
    if len(kinds) > 1:  # such as a mean for each row, from a Python loop
        return outcome
    loss, share = paddle.zeros([], outcome.loss.dtype), scope.rows / sum(counts)
    for place, (kind, _, count) in enumerate(own):
        _, numbers, sizes = zip(*(rank[place] for rank in ranks), strict=True)
        if count:  # a mean over nothing may be NaN
            stays = kind in ("constant", "other") or (_alike(numbers) and _alike(sizes))
            factor = 1 if stays else (count / sum(sizes) if kind == "mean" else 1) / share
            value = values[place] * factor
            loss = loss + (value.astype(loss.dtype) if hasattr(value, "astype") else value)
    return outcome._replace(loss=loss)


def _alike(values: tuple[float, ...]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)


def _own_rows(outcome: StepOutput, counts: list[int], rank: int) -> StepOutput:
    """Every rank has the output for all rows, and the metrics must count each once."""
    whole, start = sum(counts), sum(counts[:rank])

    def cut(leaf: Any) -> Any:
        each = len(leaf) // whole if getattr(leaf, "ndim", 0) else 0
        return leaf[each * start : each * (start + counts[rank])] if each else leaf

    leaves = tree.leaves((outcome.output, outcome.label))
    if any(len(leaf) % whole for leaf in leaves if getattr(leaf, "ndim", 0)):  # its own rows
        return outcome
    output, label = tree.map_leaves(cut, (outcome.output, outcome.label))
    return outcome._replace(output=output, label=label)
