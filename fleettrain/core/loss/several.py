"""A loss for each output of a model."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

import paddle

from fleettrain.core.loss.arguments import Caller
from fleettrain.core.loss.labels import as_column
from fleettrain.errors import ConfigError, DataError, suggest

Function = Callable[..., Any]


def as_one(loss: Any) -> Function | None:
    """What the Trainer's `loss=` takes, as one function."""
    if isinstance(loss, Mapping):
        return LossesByKey(loss)
    if isinstance(loss, Sequence) and not isinstance(loss, str):
        return SumOfLosses(loss)
    return None if loss is None else _checked(loss)


def _checked(loss: Any) -> Function:
    if isinstance(loss, type):
        raise ConfigError(f"loss= takes an instance, and not its class: write {loss.__name__}()")
    if not callable(loss):
        raise ConfigError(
            "loss= takes a function of (output, label) or a layer, such as paddle.nn.MSELoss(), "
            f"or a list or a dict of them, not {loss!r:.80}"
        )
    return loss


class _Several(paddle.nn.Layer):
    def __init__(self, losses: Sequence[Function]) -> None:
        super().__init__()
        if not losses or not all(map(callable, losses)):
            raise ConfigError(
                f"a list or a dict in loss= takes one or more functions or layers: {losses!r}"
            )
        self.layers = paddle.nn.LayerList([f for f in losses if isinstance(f, paddle.nn.Layer)])
        self._calls = [Caller(_checked(function)) for function in losses]

    def _values(self, outputs: list[Any], labels: list[Any]) -> list[Any]:
        return [
            call(output, as_column(label, output), None)
            for call, output, label in zip(self._calls, outputs, labels, strict=True)
        ]


class SumOfLosses(_Several):
    """Gives each loss the output and the label in its place, or the only output or label."""

    def forward(self, output: Any, label: Any) -> list[Any]:
        if isinstance(output, Mapping):
            if not (isinstance(label, Mapping) and label.keys() <= output.keys()):
                raise DataError(
                    f"a list of losses goes by place, but the model returns the keys {list(output)}"
                    ". Return a tuple, or give loss= as a dict with those keys"
                )
            output = [output[key] for key in label]
        return self._values(self._each(output, "outputs"), self._each(label, "labels"))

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


class LossesByKey(_Several):
    """Gives each loss the output and the label under its key, or the only one, and logs it."""

    def __init__(self, losses: Mapping[str, Function]) -> None:
        super().__init__(list(losses.values()))
        self._keys = list(losses)

    def forward(self, output: Any, label: Any) -> dict[str, Any]:
        values = self._values(self._each(output, "output"), self._each(label, "label"))
        parts = {f"{key}_loss": value for key, value in zip(self._keys, values, strict=True)}
        return {"loss": reduce(add, values), **parts}

    def _each(self, value: Any, name: str) -> list[Any]:
        if isinstance(value, tuple | list):
            raise DataError(
                f"a dict of losses goes by key, but the {name}s come by place. Give them as a "
                f"dict with the keys {self._keys}, or give loss= as a list"
            )
        if not isinstance(value, Mapping):
            return [value] * len(self._keys)
        for key in self._keys:
            if key not in value:
                raise DataError(f"the loss {key!r} has no {name}. {suggest(key, value)}")
        return [value[key] for key in self._keys]
