"""A `forward` that takes the labels and returns its loss, as PaddleNLP's models do."""

import dataclasses
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.operations import TENSORS
from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.core.batch.forward import Forward
from fleettrain.core.batch.roles import WEIGHT_KEY, Roles
from fleettrain.core.loss import Loss, StepOutput, describe
from fleettrain.core.loss.step_output import is_scalar
from fleettrain.core.weights import running_statistics
from fleettrain.errors import ConfigError

_NAMES = ("labels", "label")


class _NoLossError(Exception):
    """`forward` got the labels, and returned no loss."""


class OwnLoss:
    """Gives `forward` the labels. If the first batch shows no loss, the default one serves."""

    def __init__(self, loss: Loss, forward: Forward, model: paddle.nn.Layer) -> None:
        self._loss, self._forward, self._model = loss, forward, model
        #: The modes, True for training, in which no batch has shown that there is no such loss.
        self.possible = {True, False} if loss.is_default else set()
        self._is_plain = False

    @property
    def is_open(self) -> bool:
        """Whether `forward` takes labels, and has yet to show whether it returns a loss."""
        takes_labels = any(name in self._forward.names for name in _NAMES)
        return takes_labels and self._loss.is_default and bool(self.possible)

    def __call__(
        self,
        run: Callable[[dict[str, Any], bool], Any],
        roles: Roles,
        batch: Any,
        compiles: bool,
        has_metrics: bool,
        training: bool,
    ) -> StepOutput | None:
        """The outcome of a batch, or None. `run` takes the labels, and whether to run compiled."""
        loss, labels = self._loss, _label_arguments(self._forward, roles, batch)
        if labels is None:
            self.possible = set() if loss.is_default else self.possible
            return None
        label, weights = roles.label(batch), batch[WEIGHT_KEY] if roles.weighted else None
        if len(labels) > 1:  # the outputs follow the order of the arguments
            label = tuple(batch[name] for name in self._forward.names if name in roles.labels)
        is_first = loss.is_default

        def step(_: Any, compiled: bool = False) -> dict[str, Any]:
            result = run(labels, compiled)
            self._is_plain = _is_plain(result)
            found = _as_step(result, label)
            loss.step = "forward"
            return found

        def attempt() -> StepOutput:
            compiled = partial(step, compiled=True) if compiles and self._is_plain else None
            return loss.of_step(step, (roles.select(batch), label), weights, compiled)

        try:
            outcome = _undone_on_failure(self._model, attempt) if is_first else attempt()
        except _NoLossError as error:
            if is_first:
                self.possible = set() if training else {True}
                return None
            raise ConfigError(
                f"{self._forward} has returned its loss before, but now returns {error}. Return "
                "the loss whenever the labels are given, or pass loss= to the Trainer"
            ) from None
        output, self.possible = outcome.output, {True, False}
        loss.optional_output = loss.optional_output or output is None or not has_metrics
        if output is None and has_metrics and labels and not training:
            output = _output_of(run({}, compiles), label)
        if not (has_metrics or _is_classification(output, label)):
            output = None
        return outcome._replace(output=output)


def _undone_on_failure(model: paddle.nn.Layer, attempt: Callable[[], StepOutput]) -> StepOutput:
    """A try that shows no loss must leave no mark, or a resumed run would differ."""
    statistics = [(tensor, to_numpy(tensor)) for tensor in running_statistics(model).values()]
    python, numpy, paddles = random.getstate(), np.random.get_state(), paddle.get_rng_state()
    try:
        return attempt()
    except _NoLossError:
        random.setstate(python)
        np.random.set_state(numpy)
        paddle.set_rng_state(paddles)
        for tensor, values in statistics:
            assign(tensor, values)
        raise


def _label_arguments(forward: Forward, roles: Roles, batch: Any) -> dict[str, Any] | None:
    """The keywords that give `forward` the labels, beside its inputs. None if it takes none."""
    given = [*forward.positional[: 1 if roles.whole else len(roles.args)], *roles.kwargs]
    if len(roles.labels) > 1 and all(key in forward.names for key in roles.labels):
        return {key: batch[key] for key in roles.labels if key not in given}
    name = next((name for name in _NAMES if name in forward.names), None)
    if name is None or not roles.labels:
        return None
    return {} if name in given else {name: roles.label(batch)}


def _is_plain(result: Any) -> bool:
    """Whether a compiled model can return `result`."""
    return isinstance(result, TENSORS) or type(result) in (tuple, list, dict)


def _as_step(result: Any, label: Any) -> dict[str, Any]:
    """What `forward` returned, as the dict of a `training_step`."""
    fields = _by_name(result)
    if fields is None:
        loss, *rest = result if isinstance(result, (tuple, list)) and result else [result]
        fields = {}
    else:
        loss = fields.pop("loss", None)
        rest = [value for value in fields.values() if not is_scalar(value)]
        rest = [fields["logits"]] if "logits" in fields else rest
    if not (isinstance(loss, TENSORS) and len(loss.shape) < 2 and is_scalar(loss)):
        raise _NoLossError(describe(result))
    step = {name: value for name, value in fields.items() if is_scalar(value) and name != "logits"}
    return {**step, "loss": loss, "output": _logits(rest, label), "label": label}


def _output_of(result: Any, label: Any) -> Any:
    """The logits in what `forward` returns without labels."""
    if (fields := _by_name(result)) is not None:
        return fields["logits"] if "logits" in fields else _logits([*fields.values()], label)
    return _logits([*result], label) if isinstance(result, (tuple, list)) else result


def _is_classification(output: Any, label: Any) -> bool:
    """Whether there is one class number for each row, so that accuracy goes without saying."""
    if not (isinstance(output, TENSORS) and isinstance(label, TENSORS)):
        return False
    one_each = list(label.shape[1:]) in ([], [1]) and "int" in str(label.dtype).lower()
    return one_each and len(output.shape) == 2 and output.shape[1] > 1


def _by_name(result: Any) -> dict[str, Any] | None:
    if isinstance(result, Mapping):
        fields = result
    elif hasattr(result, "_fields"):
        fields = result._asdict()
    elif dataclasses.is_dataclass(result):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif hasattr(result, "loss") and not isinstance(result, paddle.Tensor):
        fields = {"loss": result.loss, "logits": getattr(result, "logits", None)}
    else:
        return None
    return {name: value for name, value in fields.items() if value is not None}


def _logits(outputs: list[Any], label: Any) -> Any:
    """One output for each label. Hidden states and the like follow them."""
    count = len(label) if isinstance(label, (tuple, Mapping)) else 1
    return tuple(outputs[:count]) if min(count, len(outputs)) > 1 else next(iter(outputs), None)
