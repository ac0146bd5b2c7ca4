"""A loss for each output of a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from fleettrain.core.loss.arguments import Caller, as_column
from fleettrain.errors import ConfigError, DataError


class SumOfLosses(paddle.nn.Layer):
    """Gives each loss the output and the label in its place, or the only output or label."""

    def __init__(self, losses: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        if not losses or not all(map(callable, losses)):
            raise ConfigError(f"a list in loss= takes one or more functions or layers: {losses!r}")
        self.layers = paddle.nn.LayerList([f for f in losses if isinstance(f, paddle.nn.Layer)])
        self._calls = [Caller(function) for function in losses]

    def forward(self, output: Any, label: Any) -> list[Any]:
        if isinstance(output, Mapping):
            if not (isinstance(label, Mapping) and label.keys() <= output.keys()):
                raise DataError(
                    f"a list of losses goes by place, but the model returns the keys {list(output)}"
                    ". Return a tuple, or name labels with the same keys in labels=, in the order "
                    "of the losses"
                )
            output = [output[key] for key in label]
        pairs = zip(self._each(output, "outputs"), self._each(label, "labels"), strict=True)
        return [
            call(own, as_column(target, own), None)
            for call, (own, target) in zip(self._calls, pairs, strict=True)
        ]

    def _each(self, value: Any, name: str) -> list[Any]:
        value = list(value.values()) if isinstance(value, Mapping) else value
        if not isinstance(value, (tuple, list)):
            return [value] * len(self._calls)
        if len(value) != len(self._calls):
            raise DataError(
                f"there are {len(self._calls)} losses and {len(value)} {name}. Give one loss for "
                "each output and label, or one function that takes them all"
            )
        return list(value)
