"""How an output and its labels reach the script's loss."""

import inspect
from collections.abc import Callable, Mapping
from functools import reduce
from operator import add
from typing import Any

import paddle

from fleettrain.core.loss.default import class_axis
from fleettrain.core.loss.labels import PaddleLabels
from fleettrain.core.loss.step_output import describe, is_scalar
from fleettrain.errors import DataError


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The arguments of a function, or of a layer's `forward`."""
    function = function.forward if isinstance(function, paddle.nn.Layer) else function
    return inspect.signature(getattr(function, "dygraph_function", function)).parameters


class Caller:
    """Calls a loss with its labels as one value, or one by one if it needs more arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._labels = function, PaddleLabels.of(function)
        found = parameters(function)
        #: Whether the loss weighs the rows itself.
        self.takes_weights = "sample_weight" in found
        self._needs_weights = (
            self.takes_weights and found["sample_weight"].default is inspect.Parameter.empty
        )
        others = [each for each in found.values() if each.name != "sample_weight"]
        self._needed = [
            each.name
            for each in others
            if each.default is each.empty and each.kind < each.VAR_POSITIONAL
        ]
        starred = any(each.kind == each.VAR_POSITIONAL for each in others)
        self._spreads = len(self._needed) > 2 or (starred and len(self._needed) == 1)

    def __call__(self, output: Any, label: Any, sample_weight: Any) -> Any:
        label = self._labels(label, output) if self._labels else label
        args, kwargs = [output, label], {}
        if isinstance(label, tuple) and not label and len(self._needed) < 2:
            args = [output]  # a batch without labels
        elif self._spreads:
            if isinstance(label, Mapping) and set(label) == set(self._needed[1:]):
                args, kwargs = [output], dict(label)
            elif isinstance(label, tuple | list):
                args = [output, *label]
            if isinstance(output, tuple | list) and len(args) + len(kwargs) < len(self._needed):
                args[:1] = output  # as a ranking or a triplet loss needs
        if self._needs_weights or (self.takes_weights and sample_weight is not None):
            kwargs["sample_weight"] = sample_weight
        try:
            result = self._function(*args, **kwargs)
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            if isinstance(error, DataError):  # ours, which says more
                raise
            raise DataError(
                f"the loss failed on an output of {describe(output)} and a label of "
                f"{describe(label)}. Check that the label has the shape, type and range that "
                f"the loss expects{_hint(output, label, error)}. The loss said: {error}"
            ) from error
        # As under `paddle.Model`. A tuple may be a total and its parts, so it is not added up.
        is_several = type(result) is list and result and all(map(is_scalar, result))
        return reduce(add, result) if is_several else result


def _hint(output: Any, label: Any, error: Exception) -> str:
    if "ignore_index" in str(error):
        return ". If a label marks what to leave out, pass it to the loss as ignore_index="
    shapes: list[Any] = [getattr(each, "shape", ()) for each in (output, label)]
    if len(shapes[0]) > 2 and shapes[0][1] > 1 and class_axis(*shapes) == 1:
        return ". The classes are on axis 1, so a cross-entropy needs axis=1"
    return ""
