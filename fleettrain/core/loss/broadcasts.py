"""Catching a loss in which an output meets other rows' labels, as [rows, 1] - [rows] does."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle

from fleettrain.compat.operations import Observer, is_mask
from fleettrain.core.loss.labels import spare_axis
from fleettrain.errors import DataError
from fleettrain.utils import tree

_ELEMENTWISE = ("add", "subtract", "subtract_from", "multiply", "divide")


def _refusal(first: Any, second: Any, result: paddle.Tensor) -> DataError:
    return DataError(
        f"the loss combines {list(first)} with {list(second)} into {list(result.shape)}, so that "
        "each output meets other labels than its own. Write label.reshape(output.shape); or, if "
        "you mean all pairs, give both tensors the same number of axes"
    )


class ColumnGuard:
    """An `Observer` that refuses a column with a gradient against a vector of the batch's rows.

    Args:
        labels: the tensors of the batch that the call gets.
        only_loss: whether the call leaves out `forward`. There, a vector with a gradient may be
            a layer's own, which is as long as the batch by chance.
    """

    def __init__(self, labels: Any, rows: int, only_loss: bool) -> None:
        self._given = {id(leaf): leaf for leaf in tree.leaves(labels)}  # and what is made of them
        self._shapes = [([rows, 1], [rows]), *[([rows], [rows, 1])] * only_loss]

    def __call__(self, kind: str, _: Callable[..., Any], args: Any, __: Any, result: Any) -> None:
        if not isinstance(result, paddle.Tensor):
            return
        tensors = [each for each in args[:2] if isinstance(each, paddle.Tensor)]
        if result.stop_gradient:
            if any(id(each) in self._given or is_mask(each) for each in tensors):
                self._given[id(result)] = result
        elif kind in _ELEMENTWISE and len(tensors) == 2:
            for output, label in tensors, tensors[::-1]:
                is_label = id(label) in self._given and label.stop_gradient
                if is_label and (list(output.shape), list(label.shape)) in self._shapes:
                    raise _refusal(output.shape, label.shape, result)


def channel_guard(output: Any, label: Any) -> list[Observer]:
    """If need be, an observer that refuses [rows, 1, h, w] against [rows, h, w]."""
    pairs = [
        {tuple(own.shape), tuple(theirs.shape)}
        for own, theirs in _pairs(output, label)
        if spare_axis(own.shape, theirs.shape) is not None
    ]

    def guard(kind: str, _: Callable[..., Any], args: Any, __: Any, result: Any) -> None:
        if kind in _ELEMENTWISE and isinstance(result, paddle.Tensor):
            shapes = [tuple(each.shape) for each in args[:2] if isinstance(each, paddle.Tensor)]
            if set(shapes) in pairs and math.prod(result.shape) > max(map(math.prod, shapes)):
                raise _refusal(shapes[0], shapes[1], result)

    return [guard] if pairs else []


def _pairs(output: Any, label: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(output, paddle.Tensor) and isinstance(label, paddle.Tensor):
        yield output, label
    elif isinstance(output, Mapping | tuple | list):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _pairs(each, label)
    elif isinstance(label, Mapping | tuple | list):
        for each in label.values() if isinstance(label, Mapping) else label:
            yield from _pairs(output, each)
