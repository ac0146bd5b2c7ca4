"""How a batch meets the model: which fields are inputs, and what the loss is."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from fleettrain.compat.jit import working_super
from fleettrain.compat.tensors import for_executor
from fleettrain.core.batch import Fields
from fleettrain.core.loss import Loss, StepOutput
from fleettrain.core.seen import SeenInputs
from fleettrain.errors import ConfigError, DataError
from fleettrain.utils import tree

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class _Method(paddle.nn.Layer):
    """One method of a model as a layer, so that `to_static` need not replace it on the model."""

    def __init__(self, model: paddle.nn.Layer, is_step: bool) -> None:
        super().__init__()
        self.model, self.is_step = model, is_step

    def forward(self, args: Any, kwargs: Any) -> Any:  # to_static cannot take *args
        return self.model.training_step(*args) if self.is_step else self.model(*args, **kwargs)


def _run_compiled(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with working_super():
        return method(*tree.map_leaves(for_executor, (args, kwargs)))


class Objective(paddle.nn.Layer):
    """The model and its loss as one layer, from a batch to a `StepOutput`."""

    def __init__(
        self,
        model: paddle.nn.Layer,
        loss: Callable[..., Any] | None,
        compile: bool,
        labels: Any = None,
    ):
        super().__init__()
        self.model = model
        self.has_step = hasattr(model, "training_step")
        if self.has_step and loss is not None:
            raise ConfigError("the model's training_step computes the loss, so leave out loss=")
        own = getattr(model, "loss", None)
        function = loss if loss is not None else own if callable(own) else None
        self.loss_function = function  # a layer's parameters and mode follow the model's
        self.loss = Loss(function, self.has_step)
        self.compiles = compile
        if compile:
            self.compiled_forward = paddle.jit.to_static(_Method(model, is_step=False))
            self.compiled_step = paddle.jit.to_static(_Method(model, is_step=True))
        self.input_count: int | None = None  # as seen in labelled data
        self.seen = SeenInputs()
        self.fields = Fields(labels)
        forward = getattr(model.forward, "dygraph_function", model.forward)  # under to_static
        self._signature = inspect.signature(forward).parameters

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs, as a tuple or a dict, and the label."""
        if len(batch) < 2:
            raise DataError("a batch needs inputs and then a label, but this one has one field")
        object.__setattr__(self, "input_count", len(batch) - 1)  # Layer's own is slow
        if isinstance(batch, Mapping):
            key = next((key for key in _LABEL_KEYS if key in batch), list(batch)[-1])
            return {name: value for name, value in batch.items() if name != key}, batch[key]
        return tuple(batch[:-1]), batch[-1]

    def inputs(self, batch: Any, labelled: bool | None) -> Any:
        """The inputs of a batch that may or may not have a label."""
        if labelled is None:
            if isinstance(batch, Mapping) and any(key in batch for key in _LABEL_KEYS):
                labelled = True
            else:
                arguments = self._signature.values()
                needed = sum(a.default is a.empty and a.kind < a.VAR_POSITIONAL for a in arguments)
                if isinstance(batch, Mapping) and self.input_count is None:
                    needed = len(batch) if needed == 1 else max(needed, self._named(batch))
                labelled = len(batch) > (self.input_count or max(needed, 1))
        return self.split(batch)[0] if labelled else batch

    def _named(self, inputs: Mapping[str, Any]) -> int:
        return sum(name in self._signature for name in inputs)

    def infer(self, inputs: Any) -> Any:
        self.seen.add(inputs)
        args, kwargs = self.arguments(inputs)
        if not self.compiles:
            return self.model(*args, **kwargs)
        return _run_compiled(self.compiled_forward, args, kwargs)

    def arguments(self, inputs: Any) -> tuple[Any, Any]:
        """A dict goes by keyword where `forward` has those names, else whole or in order."""
        if not isinstance(inputs, Mapping):
            return tuple(inputs), {}
        kinds = [argument.kind for argument in self._signature.values()]
        if self._named(inputs) == len(inputs) or kinds == [inspect.Parameter.VAR_KEYWORD]:
            return (), inputs
        if kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD] and len(inputs) > 1:
            return (inputs,), {}
        return tuple(inputs.values()), {}

    def forward(self, batch: Any) -> StepOutput:
        if self.has_step:
            self.seen.add(self.inputs(batch, None))
            if not self.compiles:
                return self.loss.of_step(self.model.training_step(batch))
            return self.loss.of_step(_run_compiled(self.compiled_step, (batch,), {}))
        inputs, label = self.split(batch)
        output = self.infer(inputs)
        return self.loss(output, label)
