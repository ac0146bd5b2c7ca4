"""A metric that the script gives as a function, made exact over all rows."""

import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import paddle

from fleettrain.compat.operations import watched
from fleettrain.compat.reading import number
from fleettrain.core.loss.arguments import parameters
from fleettrain.core.loss.step_output import describe
from fleettrain.core.loss.trace import LossTrace
from fleettrain.errors import ConfigError, DataError
from fleettrain.metrics import rows
from fleettrain.metrics.rows import Kept
from fleettrain.utils import tree
from fleettrain.utils.log import say

#: The values that are kept before a function is tested for being a mean.
KEPT_VALUES = 1 << 18
_MANY_VALUES = 1 << 27
# Small and uneven, as any metric is nearly the mean of its values on two large halves.
_CUTS = (1, 3, 6, 11, 19, 32)
# What a function may raise on rows that it was not written for, such as those of one class.
_UNFIT = (ValueError, ArithmeticError, IndexError, TypeError, RuntimeError, AssertionError)
# What scikit-learn says of scores in place of classes, whichever rows they are of.
_NO_CLASSES = "mix of .* and continuous|unknown is not supported"


class BatchMean:
    """States that a metric function gives a mean over its batch, whatever it does with the rows.

    The result is the mean of its values on the batches, weighted by their rows.

    Args:
        function: from an output and its label to a number.

    Example:
        Trainer(model, metrics=[BatchMean(recall_among_the_batch)])
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def name_of(function: Any) -> str:
    """The name of a metric function in the results."""
    function = function.function if isinstance(function, BatchMean) else function
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__.lower())


class _Value(NamedTuple):
    """A function's value on some rows, and what that would be a mean over."""

    value: float
    weight: float
    kind: str | None  # "mean" or "sum", if Paddle's operations showed it


class FunctionMetric:
    """Keeps the rows, and calls the function once on all of them.

    When the rows grow many, a function that proves to be a mean or a sum over them is folded into
    running totals. Each further fold tests that again.
    """

    def __init__(self, name: str, function: Any) -> None:
        self._name, self._per_batch = name, isinstance(function, BatchMean)
        self._function = function.function if self._per_batch else function
        names = list(parameters(self._function))
        self.takes_weights = "sample_weight" in names
        self._is_scikit = names[:1] == ["y_true"]  # which takes arrays, and the label first
        #: The structure of this rank's own batches, whose named tuples an exchange would lose.
        self.example: Any = None
        self._kept: list[Kept] = []
        self._size, self._limit = 0, KEPT_VALUES
        # A total and its weight: by rows, and by labels where a row has several.
        self._totals = np.zeros((2, 2))
        self._summed = self._by_rows = self._proven = False

    def add(self, batches: list[Kept], sizes: list[int]) -> None:
        """Count some batches, which have `sizes` rows."""
        first, self.example = self.example is None, tree.map_leaves(lambda _: None, batches[0])
        whole = []
        for kept, size in zip(batches, sizes, strict=True):
            if self._per_batch or not rows.count(kept):
                self._fold_batch(kept, size)
            else:
                whole.append(kept)
        if first and whole:
            self._rehearse(whole[0])
        self._kept += rows.joined(whole)
        self._size += sum(map(rows.size, whole))
        if self._size > self._limit:
            self._kept = rows.joined(self._kept)
            if self._proven or self._is_mean(max(self._kept, key=rows.count)):
                self._proven = True
                self._fold()
            else:
                if self._limit < _MANY_VALUES <= 2 * self._size:
                    say(
                        f"the metric {self._name!r} is no mean over rows, so all outputs are kept "
                        "for it. A paddle.metric.Metric that counts would keep memory flat"
                    )
                self._limit = 2 * self._size

    def _rehearse(self, kept: Kept) -> None:
        """So that a mistake shows before the epoch's end. A batch of one class is no mistake."""
        try:
            self._call(kept)
        except ValueError as error:
            if self._is_scikit and re.search(_NO_CLASSES, str(error)):
                raise

    def state(self) -> dict[str, Any]:
        """The totals and the rows that are kept."""
        flags = {"summed": self._summed, "by_rows": self._by_rows}
        return {"totals": self._totals.copy(), "kept": list(self._kept), **flags}

    def merge(self, state: Any) -> None:
        """Add the state of another rank, or of a checkpoint. Format 1 had a total and a weight."""
        if not isinstance(state, dict):
            state = {"totals": np.array([state] * 2), "kept": [], "summed": False, "by_rows": True}
        self._totals += state["totals"]
        self._summed |= state["summed"]
        self._by_rows |= state["by_rows"]
        self._kept += [tuple(kept) for kept in state["kept"]]
        self._size += sum(map(rows.size, state["kept"]))

    def fresh(self) -> "FunctionMetric":
        """The same metric, having counted nothing."""
        function = BatchMean(self._function) if self._per_batch else self._function
        other = FunctionMetric(self._name, function)
        other.example = self.example
        return other

    def running(self) -> float:
        """A value for the progress bar, which must not cost a call on all rows."""
        if self._totals[0, 1]:
            return self._mean()
        recent, size = [], 0
        for kept in reversed(self._kept):
            recent.append(rows.take(kept, slice(-4096, None)))
            if (size := size + rows.size(kept)) > KEPT_VALUES:
                break
        with suppress(*_UNFIT):
            return self._call(max(rows.joined(recent), key=rows.count)).value
        return math.nan

    def value(self) -> float:
        """The value over all rows. It uses up what is kept."""
        if self.example is not None:
            self._kept = [tree.map_leaves(lambda _, a: a, self.example, k) for k in self._kept]
        self._kept = groups = rows.joined(self._kept)
        if groups and not self._totals[0, 1]:
            if len(groups) == 1:
                return self._call(groups[0], quiet=False).value
            largest = max(groups, key=rows.count)
            traced = self._try(largest).kind is not None
            if not (traced and self._is_mean(largest)):
                for axes in range(1, len(rows.label_shape(largest)) + 1):
                    elements = rows.joined(rows.as_elements(kept, axes) for kept in groups)
                    if len(elements) == 1 and all(self._is_of_labels(k, axes) for k in groups[:8]):
                        return self._call(elements[0], quiet=False).value
                if not self._is_mean(largest):
                    raise self._refusal("gets batches of different shapes, which cannot be joined")
        self._fold()
        return self._mean()

    def _mean(self) -> float:
        total, weight = self._totals[0 if self._by_rows or self._summed else 1]
        return float(total if self._summed else total / weight) if weight else math.nan

    def _call(self, kept: Kept, quiet: bool = True) -> _Value:
        output, label, weights = kept
        if not self._is_scikit:
            output, label, weights = tree.map_leaves(_as_tensor, kept)
        args = (label, output) if self._is_scikit else (output, label)
        kwargs = {} if weights is None else {"sample_weight": weights}
        trace = LossTrace(rows.count(kept) or 1)
        with warnings.catch_warnings(), paddle.no_grad():
            if quiet:
                warnings.simplefilter("ignore")
            with watched(trace):
                result = self._result(args, kwargs)
            if math.prod(getattr(result, "shape", ())) != 1 or not hasattr(result, "__float__"):
                raise ConfigError(
                    f"the metric {self._name!r} must give one number, not {describe(result)}"
                )
            value = number(result)
            terms = [term for term in trace.terms(result) or () if term.kind != "constant"]
            kinds = {term.kind for term in terms}
            counts = {float(term.count(None)) for term in terms if term.kind == "mean"}
        if kinds == {"mean"} and len(counts) == 1:
            return _Value(value, counts.pop(), "mean")
        weight = rows.count(kept) if weights is None else kept[2].sum(dtype=float)
        return _Value(value, weight, "sum" if kinds == {"sum"} else None)

    def _result(self, args: Any, kwargs: Any) -> Any:
        try:
            return self._function(*args, **kwargs)
        except ValueError as error:
            if not self._is_scikit:
                raise
            raise DataError(
                f"the metric {self._name!r} gets the model's output as it is, {describe(args[1])}, "
                "and failed. If it needs classes or probabilities, name a built-in metric such as "
                "'f1', 'auc' or 'log_loss', or call it from a function of (output, label). It "
                f"said: {error}"
            ) from error

    def _try(self, kept: Kept) -> _Value:
        with suppress(*_UNFIT):
            return self._call(kept)
        return _Value(math.nan, rows.count(kept), None)

    def _splits(self, kept: Kept, whole: _Value, cuts: Any) -> tuple[bool, bool]:
        """Whether the values on parts of the rows give the whole's, and whether they differ."""
        ends = [0, *(cut for cut in cuts if 0 < cut < rows.count(kept)), rows.count(kept)]
        parts = [self._try(rows.take(kept, slice(*span))) for span in pairwise(ends)]
        values = np.array([part.value for part in parts if part.weight])
        weights = np.array([part.weight for part in parts if part.weight])
        if not whole.weight or not len(values):
            return True, False
        found = values.sum() if whole.kind == "sum" else values @ weights / weights.sum()
        scale = np.abs(values).max()
        return abs(found - whole.value) <= 1e-4 * scale, np.ptp(values) > 0.05 * scale

    def _is_mean(self, kept: Kept) -> bool:
        """Equal values on all parts show nothing, unless Paddle's operations showed a mean too."""
        random, count, evidence = np.random.default_rng(0), rows.count(kept), 0
        for _ in range(6):
            sample = rows.take(kept, random.permutation(count)[:48])
            whole = self._try(sample)
            holds, differ = self._splits(sample, whole, _CUTS)
            if not holds:
                return False
            evidence += differ or whole.kind is not None
        return evidence >= 3 and self._splits(kept, self._try(kept), [count // 3])[0]

    def _is_of_labels(self, kept: Kept, axes: int) -> bool:
        """Whether the value is the same with each token or pixel as a row."""
        kept = rows.take(kept, slice(48))
        before, after = (self._try(each).value for each in (kept, rows.as_elements(kept, axes)))
        return math.isclose(before, after, rel_tol=1e-4, abs_tol=1e-7)

    def _fold(self) -> None:
        for kept in self._kept:
            whole, labels = self._call(kept), math.prod(rows.label_shape(kept))
            tested = self._proven and math.isfinite(whole.value)
            if tested and not self._splits(kept, whole, [rows.count(kept) // 3])[0]:
                raise self._refusal("was a mean over the earlier rows, but is none over these")
            if whole.kind is None and labels > 1 and not self._by_rows:
                self._by_rows = not self._is_of_labels(kept, 1)
            self._count(whole, labels if whole.kind is None and kept[2] is None else 1)
        self._kept, self._size, self._limit = [], 0, KEPT_VALUES

    def _fold_batch(self, kept: Kept, size: int) -> None:
        found = self._call(kept, quiet=False)
        if self._per_batch:
            found = _Value(found.value, size if kept[2] is None else kept[2].sum(dtype=float), None)
        elif found.kind is None:
            raise self._refusal("gets outputs and labels that do not all have the rows first")
        self._count(found if found.kind != "sum" else found._replace(weight=size), 1)

    def _count(self, found: _Value, labels: int) -> None:
        self._summed |= found.kind == "sum"
        if found.weight:
            total = found.value * (1 if found.kind == "sum" else found.weight)
            self._totals += np.outer([1, labels], [total, found.weight])

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"the metric {self._name!r} {reason}. For the mean of its values on the batches, pass "
            "fleettrain.metrics.BatchMean(function); for any other value, write it as a "
            "paddle.metric.Metric"
        )


def _as_tensor(leaf: Any) -> Any:
    return paddle.to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
