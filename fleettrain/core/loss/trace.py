"""Following a loss or a metric as it is computed, to learn what it is a mean or a sum over.

The function runs once and unchanged. Each reduction over the rows starts a `Term`, linear
operations carry terms along, and any other operation on them makes the result `_OTHER`.
"""

import math
from collections.abc import Callable
from enum import Enum
from numbers import Real
from typing import Any, NamedTuple

import paddle

from fleettrain.compat.operations import TENSORS, Parameter, is_mask, shape_of
from fleettrain.core.gathering import gathered
from fleettrain.core.loss.sample_weight import SampleWeight, nonzero
from fleettrain.core.loss.terms import Lazy, Term, Terms, as_count, constant, fixed
from fleettrain.errors import ConfigError


class _Mark(Enum):
    CONSTANT = "computed from parameters alone"
    OTHER = "computed from all rows together, as no mean or sum is"
    MEMBERS = "a stack, whose first axis is not the rows"


_CONSTANT, _OTHER, _MEMBERS = _Mark


class _Divided(NamedTuple):
    """Values of rows that were divided by a count, before any sum over them."""

    count: Any
    for_means: bool = True  # a mean of values that were divided by a number is a plain mean


_MOST_HEADS = 4
_LINEAR = ("add", "subtract", "subtract_from", "multiply", "divide")


def _unweighable(value: Any) -> Lazy:
    def get(weights: SampleWeight | None) -> Any:
        if weights is not None:
            raise cannot_weigh()
        return value

    return get


def cannot_weigh() -> ConfigError:
    """The error for sample weights that have no values of single rows to multiply."""
    return ConfigError(
        "sample_weight cannot weigh this loss, which does not end in a plain mean or sum over the "
        "rows. Weigh them yourself: give the loss an argument named sample_weight, or read "
        "batch['sample_weight'] in training_step"
    )


class LossTrace:
    """An `Observer` for one call on a batch of `rows` rows.

    `summed` is what earlier calls showed. It settles whether a half of two rows' sum is a mean.
    """

    def __init__(self, rows: int, summed: bool | None = None) -> None:
        self.rows, self._summed = rows, summed
        self._half_or_mean = summed is None and rows == 2
        #: Whether a mask picked values, so that sizes depend on the data.
        self.selected = False
        #: Whether the call looked at the data, so that the same shapes may give another count.
        self.looked = False
        # Each entry holds its tensor, whose id could otherwise be given to another.
        self._known: dict[int, tuple[Any, Any]] = {}
        self._read: list[tuple[float, Any]] = []

    def terms(self, value: Any) -> Terms | None:
        """What a result is made of, or None if it is not made of means, sums and constants."""
        found = self._number(value) if isinstance(value, Real) else self._of(value)
        if found is _CONSTANT:
            return (constant(value),)
        if type(found) is not tuple:
            return None
        sums = [term for term in found if term.kind == "sum"]
        if self._summed or not sums or not all(term.per_row for term in sums):
            return found
        if self._half_or_mean:
            return None
        return tuple(
            term.over(fixed(self.rows)).then(lambda v: v * self.rows) if term in sums else term
            for term in found
        )

    def __call__(
        self, kind: str, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if not args:
            kwargs = dict(kwargs)
            args = [kwargs.pop(name) for name in ("x", "input", "inputs", "y") if name in kwargs]
        if not args or result is NotImplemented:
            return
        first = args[0]
        own = self._of(first)
        found: Any = None
        if kind in _LINEAR:
            other = args[1] if len(args) > 1 else kwargs.get("y", kwargs.get("other"))
            theirs = self._of(other)
            if own is not None or theirs is not None or kind == "divide":
                found = self._combine(kind, first, own, other, theirs, result)
        elif kind in ("mean", "sum"):
            axis = args[1] if len(args) > 1 else kwargs.get("axis", kwargs.get("dim"))
            again = lambda x: stock(x, *args[1:], **kwargs)  # noqa: E731
            found = self._reduce(kind, first, own, axis, again, result)
        elif kind == "look":
            self.looked = True
        elif kind == "product":
            known = [own, *map(self._of, args[1:2])]
            found = _CONSTANT if known == [_CONSTANT] * 2 else None
        elif kind in ("stack", "add_n"):
            found = self._gather(kind, list(first) if isinstance(first, list | tuple) else [first])
        elif kind == "select" or (kind == "index" and any(map(is_mask, _listed(args[1])))):
            self.selected = True
        elif own is not None and own is not _MEMBERS:
            found = self._follow(kind, own, first, result)
        if found is not None:
            self._known[id(result)] = result, found

    def _of(self, value: Any) -> Any:
        if known := self._known.get(id(value)):
            return known[1]
        return _CONSTANT if isinstance(value, Parameter) else None

    def _number(self, value: Any) -> Any:
        """What a Python number is, if it was read from a tensor."""
        return next((terms for read, terms in self._read[::-1] if abs(read - value) < 1e-5), None)

    def _follow(self, kind: str, own: Any, first: Any, result: Any) -> Any:
        """An operation on one tensor."""
        if kind == "read":
            self._read.append((result, own))
            return None
        if not isinstance(result, TENSORS):
            return None
        if isinstance(own, _Divided):
            return own if kind in ("reshape", "negate") else None
        if type(own) is not tuple:
            return own
        if kind == "negate":
            return _each(own, lambda value: -value)
        if kind == "reshape" and _size(first) == 1:
            return own
        if kind == "clip" and first.stop_gradient and [term.kind for term in own] == ["sum"]:
            return own  # a count that is kept from zero
        return _OTHER

    def _reduce(
        self, kind: str, values: Any, own: Any, axis: Any, again: Callable[[Any], Any], result: Any
    ) -> Any:
        if own is _CONSTANT or own is _OTHER:
            return own
        shape = shape_of(values)
        if type(own) is tuple:
            if kind == "mean" and shape == (self.rows,) and self._one_for_each_row(own):
                return (Term("mean", _unweighable(result), fixed(self.rows), (self.rows,)),)
            if _size(values) == 1:
                return own
            return _each(own, again) if _size(result) == 1 else _OTHER
        if not shape:
            return None
        axes = [int(each) % len(shape) for each in _listed(axis)] if axis is not None else []
        has_rows = own is not _MEMBERS and (self.selected or shape[0] % self.rows == 0)
        has_rows |= own is not _MEMBERS and bool(gathered())  # all ranks' rows are of any number
        if axes and (_size(result) != 1 or shape[0] == 1) and not (has_rows and 0 in axes):
            return own if isinstance(own, _Divided) else None  # each row is still on its own
        if _size(values) == 1 and self.rows > 1 and not self.selected:
            return None
        count = paddle.numel(values) if -1 in shape else math.prod(shape) // (_size(result) or 1)
        if isinstance(own, _Divided) and (kind == "sum" or own.for_means):
            if own.count is None:
                return _OTHER
            count = own.count if kind == "sum" else as_count(own.count) * as_count(count)
            return (Term("mean", _unweighable(result), _unweighable(count), shape),)

        def value(weights: SampleWeight | None) -> Any:
            if weights is None:
                return result
            weighted = again(weights.times(values))
            if kind == "sum":
                return weighted
            return weighted / nonzero(weights.mean).astype(weighted.dtype)

        if kind == "sum":
            return (Term("sum", value, shape=shape),)
        return (Term("mean", value, fixed(count), shape),)

    def _gather(self, kind: str, members: list[Any]) -> Any:
        known = [self._of(member) for member in members]
        if all(each is _CONSTANT for each in known):
            return _CONSTANT
        if not any(type(each) is tuple or each is _OTHER for each in known):
            return _MEMBERS if kind == "stack" and _size(members[0]) > 1 else None
        parts = [self._summand(member, each) for member, each in zip(members, known, strict=True)]
        if None in parts or any(_size(member) != 1 for member in members):
            return _OTHER
        if kind == "add_n":
            return sum(parts, ())

        def placed(index: int) -> Callable[[Any], Any]:
            return lambda v: paddle.eye(len(parts), dtype=v.dtype)[index] * v.reshape([])

        return tuple(term.then(placed(i)) for i, part in enumerate(parts) for term in part)

    def _summand(self, value: Any, known: Any) -> Any:
        """The terms of something that is added to other terms, or None."""
        if type(known) is tuple:
            return known
        return (constant(value),) if _is_constant(value, known) else None

    def _combine(self, kind: str, left: Any, own: Any, right: Any, theirs: Any, result: Any) -> Any:
        """An operation on two values."""
        if kind == "subtract_from":
            kind, left, own, right, theirs = "subtract", right, theirs, left, own
        pooled = [each is _OTHER or type(each) is tuple for each in (own, theirs)]
        if not any(pooled):
            return self._per_row(kind, left, own, right, theirs, result)
        widest = max(_size(v) for v, p in zip((left, right), pooled, strict=True) if p)
        one_row = self.rows == 1 and kind == "divide" and own is None and isinstance(left, TENSORS)
        if _size(result) > widest or one_row:
            # Spread over the rows again, as in a normalisation.
            count = self._count(right, theirs) if kind == "divide" and not pooled[0] else None
            return count and _Divided(count(None))
        if _OTHER in (own, theirs):
            is_sum = kind in ("add", "subtract") and all(pooled) and own is not theirs
            if not (is_sum and gathered()):
                return _OTHER
            # Such as cross-entropy over this rank's rows, plus Dice over those of all ranks.
            own, theirs = (
                (Term("other", _unweighable(value)),) if known is _OTHER else known
                for value, known in ((left, own), (right, theirs))
            )
        if kind in ("add", "subtract"):
            if kind == "add" and any(isinstance(v, Real) and v == 0 for v in (left, right)):
                return own or theirs  # where Python's `sum` starts
            first, second = self._summand(left, own), self._summand(right, theirs)
            if not (first and second) or _size(left) != _size(right):
                return _OTHER
            return first + (second if kind == "add" else _each(second, lambda value: -value))
        if kind == "multiply":
            terms, factor, known = (own, right, theirs) if pooled[0] else (theirs, left, own)
            if not _is_constant(factor, known):
                return _OTHER
            if isinstance(factor, Real):
                if factor == 0:  # how scripts keep unused parameters in the graph
                    return (constant(result),)
                if math.isclose(abs(float(factor)) * self.rows, 1):
                    terms = tuple(term._replace(per_row=True) for term in terms)
            return _each(terms, lambda value: _like(value, factor) * factor)
        return self._divide(own, right, theirs, result) if pooled[0] else _OTHER

    def _divide(self, terms: Terms, divisor: Any, known: Any, result: Any) -> Any:
        kinds = {term.kind for term in terms}
        if isinstance(divisor, Real) and divisor == self.rows and self._one_for_each_row(terms):
            return (Term("mean", _unweighable(result), fixed(self.rows), (self.rows,)),)
        if kinds == {"sum"} and isinstance(divisor, Real) and not self._summed:
            # max(count, 1) keeps a count from zero.
            if type(read := self._number(divisor) or (divisor == 1 and self._number(0))) is tuple:
                return self._over(terms, self._count(None, read))
            shape = terms[0].shape
            sizes = {self.rows, *(math.prod(shape[: axis + 1]) for axis in range(len(shape)))}
            if divisor in sizes or divisor / 2 in sizes:
                return self._over(terms, fixed(float(divisor)))
            if divisor != 2:  # a count that Paddle did not compute, or a constant: who can say
                return _OTHER
        elif type(known) is tuple:
            same = kinds == {term.kind for term in known} - {"constant"} and len(kinds) == 1
            return self._over(terms, self._count(divisor, known) if same else None)
        elif kinds == {"sum"} and known is None and getattr(divisor, "stop_gradient", False):
            return self._over(terms, _unweighable(divisor) if _size(divisor) == 1 else None)
        if not _is_constant(divisor, known):
            return _OTHER
        return _each(terms, lambda value: _like(value, divisor) / divisor)

    def _over(self, terms: Terms, count: Lazy | None) -> Any:
        return _OTHER if count is None else tuple(term.over(count) for term in terms)

    def _count(self, divisor: Any, known: Any) -> Lazy | None:
        """A divisor as a count: one sum or mean without a gradient, perhaps kept from zero."""
        if type(known) is not tuple:
            return None
        if divisor is not None and not (divisor.stop_gradient and _size(divisor) == 1):
            return None
        counts = [term for term in known if term.kind != "constant"]
        added = [term.value(None) for term in known if term.kind == "constant"]
        small = all(abs(float(value)) < 1e-3 for value in added if isinstance(value, Real))
        return counts[0].value if len(counts) == 1 and small else None

    def _per_row(self, kind: str, left: Any, own: Any, right: Any, theirs: Any, result: Any) -> Any:
        """An operation on two values, neither of which was reduced over the rows."""
        for value, known, other, its in (left, own, right, theirs), (right, theirs, left, own):
            # Such as a parameter's distance from where it started.
            if known is _CONSTANT and _is_constant(other, its) and _size(value) == _size(result):
                return _CONSTANT
            if isinstance(known, _Divided) and kind == "multiply":
                return known
        if kind == "divide" and isinstance(right, int) and right == self.rows and not self._summed:
            return _Divided(None if self._half_or_mean else right, for_means=False)
        return None

    def _one_for_each_row(self, terms: Terms) -> bool:
        """Whether a Python loop over the rows made the terms."""
        if gathered():  # terms over all ranks' rows have any size
            return False
        sizes = [term.shape[0] for term in terms if term.kind != "constant"]
        if 1 < self.rows <= _MOST_HEADS:  # as many terms may be those of flattened heads
            return len(sizes) >= self.rows and any(size % self.rows for size in sizes)
        return len(sizes) >= self.rows and any(size != self.rows for size in sizes)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _size(value: Any) -> int:
    """How many values there are. A size that only the running graph knows counts as several."""
    if not isinstance(value, TENSORS):
        return 1
    return math.prod(2 if size == -1 else size for size in shape_of(value))


def _is_constant(value: Any, known: Any) -> bool:
    if known is not None:
        return known is _CONSTANT
    return isinstance(value, Real) or getattr(value, "stop_gradient", False)


def _like(value: Any, other: Any) -> Any:
    tensors = isinstance(value, TENSORS) and isinstance(other, TENSORS)
    floats = tensors and any(name in str(other.dtype).lower() for name in ("float", "fp"))
    return value.astype(other.dtype) if floats else value


def _each(terms: Any, function: Callable[[Any], Any]) -> Any:
    return tuple(term.then(function) for term in terms) if type(terms) is tuple else terms
