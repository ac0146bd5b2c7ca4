"""What a model's outputs mean, as the loss shows by what it does with them."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import paddle


class Scores(NamedTuple):
    """How to read one output. None stands for what the loss did not show."""

    logits: bool | None = None  # or else probabilities
    exclusive: bool | None = None  # one class among several, or else a yes or no for each value
    axis: int | None = None  # of the classes
    ignore_index: int | None = None


_UNKNOWN = Scores()


@dataclass
class _Origin:
    """Values that several tensors show, each in a shape of its own."""

    scores: Scores = _UNKNOWN
    from_loss: bool = False  # a loss outranks an activation


#: An origin, and for each axis of a tensor the origin's axis that it is, where that is known.
_View = tuple[_Origin, tuple[int | None, ...]]


class ScoreTrace:
    """An `Observer` that follows tensors through reshapes into activations and losses."""

    def __init__(self) -> None:
        # Weak references, or a `training_step` would keep activations that recomputation frees.
        self._views: dict[int, tuple[weakref.ref[Any], _View]] = {}
        self._ignored: set[int] = set()

    def of(self, output: Any) -> Scores:
        """What the call showed about one of the model's outputs."""
        if not isinstance(output, paddle.Tensor):
            return Scores()
        origin, axes = self._view(output)
        scores = origin.scores
        known = scores.axis is not None and scores.axis in axes
        ignored = scores.ignore_index
        if ignored is None and len(self._ignored) == 1:  # say, for an output that the loss resizes
            (ignored,) = self._ignored
        return scores._replace(
            axis=axes.index(scores.axis) if known else None, ignore_index=ignored
        )

    def __call__(
        self, kind: str, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if not args or not isinstance(first := args[0], paddle.Tensor):
            return
        number: Any = args[1] if len(args) > 1 and isinstance(args[1], Real) else 0
        if kind == "cross_entropy":
            self._ignored.add(args[5])
            self._note(first, Scores(args[3], True, args[6], args[5]), from_loss=True)
        elif kind == "nll":
            self._ignored.add(args[3])
            self._note(first, Scores(True, True, 1, args[3]), from_loss=True)
        elif kind in ("logit_loss", "probability_loss"):
            self._note(first, Scores(kind == "logit_loss", False), from_loss=True)
        elif kind in ("sigmoid", "softmax"):
            scores = Scores(True, False) if kind == "sigmoid" else Scores(True, True, args[1])
            self._note(first, scores)
            self._note(result, scores._replace(logits=stock.__name__.startswith("log")))
        elif kind == "log":
            self._note(first, Scores(logits=False))
        elif (
            kind in ("reshape", "transpose", "index", "clip")
            or (kind in ("multiply", "divide") and number > 0)  # a temperature
            or (kind == "add" and 0 < number < 1e-3)
        ):
            origin, axes = self._view(first)
            order = kwargs.get("perm", args[1:2] and args[1]) if kind == "transpose" else None
            if isinstance(order, list | tuple):
                axes = tuple(axes[axis] for axis in order)
            elif kind == "transpose" or result.ndim != first.ndim or kind == "reshape":
                axes = _kept_axes(first.shape, result.shape, axes)
            self._views[id(result)] = weakref.ref(result), (origin, axes)

    def _view(self, tensor: paddle.Tensor) -> _View:
        known = self._views.get(id(tensor))
        if known is None or known[0]() is not tensor:
            view: _View = _Origin(), tuple(range(tensor.ndim))
            known = self._views[id(tensor)] = weakref.ref(tensor), view
        return known[1]

    def _note(self, tensor: paddle.Tensor, scores: Scores, from_loss: bool = False) -> None:
        origin, axes = self._view(tensor)
        if origin.scores is _UNKNOWN or from_loss > origin.from_loss:
            axis = axes[scores.axis] if scores.axis is not None and axes else None
            origin.scores, origin.from_loss = scores._replace(axis=axis), from_loss


def _kept_axes(before: Any, after: Any, axes: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """The axes that a reshape leaves as they were, at the front or else at the end."""
    kept: list[int | None] = [None] * len(after)
    for step, start in (-1, -1), (1, 0):
        for place in range(min(len(before), len(after))):
            at = start + step * place
            if before[at] != after[at]:
                break
            kept[at] = axes[at]
    return tuple(kept)
