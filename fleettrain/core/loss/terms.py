"""A number that was computed from a batch, as a sum of means, sums and constants."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, Literal, NamedTuple

import paddle

from fleettrain.core.loss.sample_weight import SampleWeight, nonzero

#: A value as it was computed, given None, or as it would be under sample weights.
#: Nothing is computed until a caller asks, so a step pays only for what it uses.
Lazy = Callable[[SampleWeight | None], Any]


class Term(NamedTuple):
    """One summand. A constant does not depend on the batch, as a penalty on weights does not.

    Only a loss that calls `all_gather` has "other" terms, which must be the same on every rank.
    """

    kind: Literal["mean", "sum", "constant", "other"]
    value: Lazy
    count: Lazy = lambda _: None  # what a mean is over
    shape: tuple[int, ...] = ()  # of the values that were reduced
    per_row: bool = False  # whether it was multiplied by one over the rows

    def then(self, function: Callable[[Any], Any]) -> "Term":
        """This term after a linear `function`."""
        value = self.value
        return self._replace(value=lambda weights: function(value(weights)))

    def over(self, count: Lazy) -> "Term":
        """This sum, divided by what it is a sum over. For a mean, `count` is a mean too."""
        value, before = self.value, self.count

        def quotient(weights: SampleWeight | None) -> Any:
            total, divisor = value(weights), count(weights)
            if isinstance(divisor, int | float):
                return total / divisor
            return total / nonzero(as_count(divisor)).astype(total.dtype)

        if self.kind == "sum":
            return Term("mean", quotient, count, self.shape)
        return Term("mean", quotient, lambda w: as_count(count(w)) * before(w), self.shape)


Terms = tuple[Term, ...]


def constant(value: Any) -> Term:
    """The term for a value that is the same in every batch."""
    return Term("constant", lambda _: value)


def fixed(count: Any) -> Lazy:
    """A count of values that all take part, as rows do, so that weights scale it by their mean."""
    return lambda weights: count if weights is None else weights.mean * as_count(count)


def total(terms: Terms, weights: SampleWeight | None) -> Any:
    """The value of all terms together."""
    values = [term.value(weights) for term in terms]
    tensors = [value for value in values if hasattr(value, "astype")]
    number = sum(value for value in values if not hasattr(value, "astype"))
    if not tensors:
        return number
    return reduce(add, [tensor.astype(tensors[0].dtype) for tensor in tensors]) + number


def as_count(count: Any) -> Any:
    """A Python number, or a float32 scalar that takes no gradient."""
    if isinstance(count, int | float):
        return count
    count = count if count.stop_gradient else count.detach()
    count = count if count.dtype == paddle.float32 else count.astype("float32")
    return count.reshape([]) if len(count.shape) else count
