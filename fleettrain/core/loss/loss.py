"""The loss of a micro-batch, with the weight that makes several of them one big batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from operator import add
from typing import Any

import paddle

from fleettrain.compat.operations import TENSORS, Observer, shape_of, watched
from fleettrain.compat.tensors import full_precision
from fleettrain.core.gathering import gathered
from fleettrain.core.loss.across_ranks import across_ranks
from fleettrain.core.loss.arguments import Caller
from fleettrain.core.loss.broadcasts import ColumnGuard, channel_guard
from fleettrain.core.loss.default import PADDING, CrossEntropy
from fleettrain.core.loss.labels import as_column
from fleettrain.core.loss.sample_weight import NotingBatch, SampleWeight
from fleettrain.core.loss.scores import Scores, ScoreTrace
from fleettrain.core.loss.step_output import StepOutput, read_result
from fleettrain.core.loss.terms import Term, Terms, as_count, total
from fleettrain.core.loss.trace import LossTrace, cannot_weigh
from fleettrain.core.loss.uneven import evened_out
from fleettrain.errors import ConfigError
from fleettrain.utils import tree
from fleettrain.utils.log import say

_KEPT_LAYOUTS = 1024


class Loss:
    """The script's loss, the model's own, or cross-entropy.

    Args:
        function: from an output and its labels to the loss. None for the default.
        step: the name of the model's method that computes the loss, if one does.
    """

    #: Whether the loss is a sum over rows, so that batches add up and are not averaged.
    #: The first call shows it.
    summed = False
    #: Whether a step has several micro-batches, by accumulation or on several ranks.
    split = False
    #: Whether some of those follow each other on one rank.
    accumulates = False
    #: Whether the metrics pass over a micro-batch that has no output, as they get theirs elsewhere.
    optional_output = False
    #: Whether the step may return None, to sit a batch out.
    may_pass = False

    def __init__(self, function: Callable[..., Any] | None, step: str | None = None) -> None:
        self.function, self.step = function, step
        self._default = CrossEntropy()
        self._call = Caller(function) if function is not None else None
        inner = function.func if isinstance(function, partial) else function
        self._is_paddles = str(getattr(inner, "__module__", "")).startswith("paddle.nn.")
        self._is_paddles &= "nll" not in self.describe().lower()  # which is safe only if watched
        self._scores: list[Scores] | None = None
        self._is_mean = False
        # The weight for each layout of batch, where shapes alone decide it and no trace is needed.
        self._weights: dict[Any, float | None] = {}
        self._shares: dict[tuple[int, int], list[float]] = {}
        self._uneven = self._noted = self._guarded = False

    @property
    def is_default(self) -> bool:
        """Whether this is the cross-entropy that the Trainer chose."""
        return self.function is None and not self.step

    def describe(self) -> str:
        """A few words for the summary."""
        if self.step or self.function is None:
            return f"from {self.step}" if self.step else "cross-entropy"
        function = self.function.func if isinstance(self.function, partial) else self.function
        return getattr(function, "__qualname__", type(function).__name__)

    def scores(self, place: int) -> Scores:
        """What the loss has shown about the output at `place` among the model's outputs."""
        if self.is_default:
            return Scores(True, True, self._default.axis, PADDING)
        return self._scores[place] if self._scores and place < len(self._scores) else Scores()

    def take_scores(self, other: "Loss") -> None:
        """Read the output as `other` has shown it to be."""
        self._scores = other._scores

    def __call__(self, output: Any, label: Any, sample_weight: Any = None) -> StepOutput:
        """The loss of a model's output against a label, or a tuple or dict of labels."""
        if self._call is None:
            return self._default(output, label, sample_weight)
        label = as_column(label, output)
        call = partial(self._call, output, label, sample_weight)
        layout = _layout((output, label)) if self._is_paddles and sample_weight is None else None
        if layout in self._weights:
            return StepOutput(call(), output, label, self._weights[layout])
        trace = self._trace((output, label))
        guards = channel_guard(output, label) + self._guard((label, sample_weight), trace, True)
        outcome = self._watch(call, trace, guards, (output, label, sample_weight))
        return self._weigh(outcome, trace, self._call.takes_weights, layout)

    def of_step(
        self,
        step: Callable[[Any], Any],
        batch: Any,
        sample_weight: Any = None,
        compiled: Callable[[Any], Any] | None = None,
        eager: bool = False,
    ) -> StepOutput:
        """The loss of `step(batch)`, a method of the model.

        `compiled` is the same as a program, which hides what its loss is a mean over. It serves
        once a batch of the same shapes has shown that, unless this call must be `eager`.
        """
        layout = _layout(batch) if compiled else None
        if compiled and not eager and layout in self._weights:
            outcome = self._read(compiled(batch), (None, None, sample_weight))
            stated = outcome.weight is not None
            return outcome if stated else outcome._replace(weight=self._weights[layout])
        trace = self._trace(batch)
        uses: list[bool] = []
        observers = self._guard(batch, trace, False)
        if sample_weight is not None:
            batch = NotingBatch(batch) if isinstance(batch, Mapping) else batch
            observers.append(
                lambda _, __, args, *___: uses.extend(a is sample_weight for a in args)
            )
        outcome = self._watch(partial(step, batch), trace, observers, (None, None, sample_weight))
        if compiled:  # whose scalars count as its loss does, so that these must too
            outcome = outcome._replace(counts={})
        weighed = any(uses) or getattr(batch, "asked", False)
        outcome = self._weigh(outcome, trace, weighed, layout)
        if compiled and layout not in self._weights and not self._noted and _trains():
            self._noted = True
            say(
                f"{self.step} runs uncompiled, as what its loss is a mean over depends on the "
                "data. To compile it, return that count as 'weight', and apply any sample_weight "
                "in the step"
            )
        return outcome

    def _trace(self, batch: Any) -> LossTrace:
        return LossTrace(_rows(batch), self.summed if self.summed or self._is_mean else None)

    def _guard(self, labels: Any, trace: LossTrace, only_loss: bool) -> list[Observer]:
        """Only for the first training batch of several rows, so that the others cost nothing."""
        if self._guarded or trace.rows < 2 or not (paddle.in_dynamic_mode() and _trains()):
            return []
        return [ColumnGuard(labels, trace.rows, only_loss)]

    def _watch(
        self, call: Callable[[], Any], trace: LossTrace, others: list[Observer], fields: Any
    ) -> StepOutput:
        scores = ScoreTrace() if self._scores is None and paddle.in_dynamic_mode() else None
        observers: list[Observer] = [trace, *others, scores] if scores else [trace, *others]

        def tell_all(*operation: Any) -> None:
            for observer in observers:
                observer(*operation)

        with watched(tell_all if len(observers) > 1 else observers[0]):
            result = call()
        self._guarded |= any(isinstance(other, ColumnGuard) for other in others)
        outcome = self._read(result, fields)
        if scores and outcome.output is not None:
            found = [scores.of(leaf) for leaf in tree.leaves(outcome.output)]
            self._scores = found
        if outcome.scalars and outcome.sample_weight is None and paddle.in_dynamic_mode():
            return outcome._replace(counts=_own_counts(trace, outcome.scalars, result))
        return outcome

    def _read(self, result: Any, fields: tuple[Any, Any, Any]) -> StepOutput:
        if result is None and self.may_pass:
            return StepOutput(None)
        return read_result(result, *fields, needs_loss=self.step != "validation_step")

    def _weigh(
        self, outcome: StepOutput, trace: LossTrace, weighed: bool, layout: Any
    ) -> StepOutput:
        """Apply the sample weights, unless the script has, and find the weight of the batch."""
        if outcome.loss is None:
            return outcome
        weights = None
        if outcome.sample_weight is not None and not weighed:
            weights = SampleWeight(outcome.sample_weight, trace.selected)
        if scope := gathered():
            outcome = outcome._replace(counts={})  # they may be those of all ranks
            return across_ranks(scope, outcome, trace.terms(outcome.loss), weights)
        if outcome.weight is None or weights:
            if (terms := trace.terms(outcome.loss)) is not None:
                with full_precision():
                    if weights:
                        outcome = outcome._replace(loss=total(terms, weights))
                    outcome = self._count(outcome._replace(weight=None), terms, weights, trace)
            elif weights:
                raise cannot_weigh()
            elif trace.rows > 1:
                self._refuse_to_split("is no mean or sum over the rows, as far as can be seen")
            by_data = trace.selected or trace.looked or isinstance(outcome.weight, TENSORS)
            if weights or by_data or outcome.parts:
                return outcome
        if layout is not None and len(self._weights) < _KEPT_LAYOUTS:
            self._weights[layout] = None if isinstance(outcome.weight, TENSORS) else outcome.weight
        return outcome

    def _count(
        self, outcome: StepOutput, terms: Terms, weights: SampleWeight | None, trace: LossTrace
    ) -> StepOutput:
        rows = trace.rows
        means = [term for term in terms if term.kind == "mean"]
        sums = [term for term in terms if term.kind == "sum"]
        if len(sums) == len(terms) and not self._is_mean:
            self.summed = True
            return outcome
        if sums or (means and self.summed):
            self._refuse_to_split("mixes a sum over the rows with a mean or a penalty")
        if not (sums or means or self.summed) and (self._is_mean or trace.selected):
            return outcome._replace(weight=0)  # such as `output.sum() * 0`, for a mean of nothing
        if sums or not means or self.summed:
            return outcome
        self._is_mean = True
        counts = [as_count(term.count(weights)) for term in means]
        weight = counts[0]
        if len(means) > 1:
            # The sum is zero only if no mean has anything to learn from.
            of_rows = [
                c for c in counts if isinstance(c, TENSORS) or trace.selected or not c % rows
            ]
            weight = reduce(add, of_rows or counts)
            if not _trains():
                outcome = outcome._replace(parts=_parts(terms, means, counts, weights, rows))
            if self.split:
                plain = [term.count(None) for term in means] if weights else counts
                by_data = trace.selected or any(isinstance(count, TENSORS) for count in plain)
                if by_data and not self.accumulates and paddle.in_dynamic_mode() and _trains():
                    evened = evened_out(outcome._replace(weight=weight), terms, counts, weights)
                    if evened is not None:
                        return evened
                self._compare(plain, rows)
        is_rows = not isinstance(weight, TENSORS) and weight == rows
        return outcome if is_rows else outcome._replace(weight=weight)

    def _compare(self, counts: list[Any], rows: int) -> None:
        """One weight serves several means only while their counts keep in proportion."""
        if paddle.in_dynamic_mode() and (_trains() or not self._shares):
            numbers = [float(count) for count in counts]
            if whole := sum(numbers):
                shares = [number / whole for number in numbers]
                first = self._shares.setdefault((len(counts), rows), shares)
                masked = any(
                    isinstance(count, TENSORS) and number % rows
                    for count, number in zip(counts, numbers, strict=True)
                )
                close = partial(math.isclose, rel_tol=1e-4)
                self._uneven = not all(map(close, shares, first)) or (
                    masked and not close(min(numbers), max(numbers))
                )
        if self._uneven:  # a static graph goes by its rehearsal
            self._refuse_to_split(
                "adds up means over different things, such as tokens and rows. That is exact only "
                "without accumulate=, in uncompiled synchronous training, and if each rank "
                "computes every mean, also one over nothing"
            )

    def _refuse_to_split(self, reason: str) -> None:
        if self.split and _trains():
            name = self.step or f"the loss {self.describe()}"
            raise ConfigError(
                f"the result of {name} {reason}. So the micro-batches of a step, from accumulate= "
                "or several ranks, cannot be combined into one big batch. Return "
                "{'loss': loss, 'weight': count}, where count is what the loss is a mean over. To "
                "average the losses of the micro-batches by their rows, give the number of rows. "
                "Or compute the loss from the rows of all ranks, with fleettrain.all_gather"
            )


def _trains() -> bool:
    return paddle.is_grad_enabled() or not paddle.in_dynamic_mode()


def _own_counts(trace: LossTrace, names: Iterable[str], result: Any) -> dict[str, Any]:
    """What each scalar is a mean over, if it is one mean."""
    found = {}
    for name in names:
        terms = trace.terms(result[name]) if isinstance(result[name], TENSORS) else None
        if terms and [term.kind for term in terms] == ["mean"]:
            found[name] = as_count(terms[0].count(None))
    return found


def _parts(
    terms: Terms, means: list[Term], counts: list[Any], weights: SampleWeight | None, rows: int
) -> list[tuple[Any, Any]]:
    constants = tuple(term for term in terms if term.kind == "constant")
    parts = [(term.value(weights), count) for term, count in zip(means, counts, strict=True)]
    return [(total(constants, weights), rows), *parts]


def _rows(batch: Any) -> int:
    """The length of the last field, which unlike a ragged or a time-major one counts the rows."""
    shapes = [shape_of(leaf) for leaf in tree.leaves(batch) if isinstance(leaf, TENSORS)]
    return max(1, next((shape[0] for shape in reversed(shapes) if shape), 1))


def _layout(batch: Any) -> Any:
    """The shapes of a batch, and whether it trains. None in a static graph."""
    if not paddle.in_dynamic_mode():
        return None
    return paddle.is_grad_enabled(), *(tuple(getattr(v, "shape", ())) for v in tree.leaves(batch))
