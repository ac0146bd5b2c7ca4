"""How a batch meets the model and its loss."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import paddle

from fleettrain.compat.jit import working_super
from fleettrain.compat.optimizers.state import before_updates
from fleettrain.compat.tensors import for_executor, gradients_kept
from fleettrain.core.batch.fields import Fields
from fleettrain.core.batch.roles import WEIGHT_KEY, Roles, WholeBatch, as_dict
from fleettrain.core.gathering import IN_A_GRAPH, MicroBatch, gathered
from fleettrain.core.loss import Loss, StepOutput
from fleettrain.core.loss.across_ranks import across_ranks, as_mean
from fleettrain.core.loss.arguments import parameters
from fleettrain.core.loss.mixed import Mixed, mixed_loss
from fleettrain.core.loss.several import Function, as_one
from fleettrain.core.own_loss import OwnLoss
from fleettrain.core.steps import TURN, has_method, own_copy, refuse_own_update, weights_of
from fleettrain.core.turns import Turns
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError, DataError
from fleettrain.utils import tree
from fleettrain.utils.patching import patched


class _Method(paddle.nn.Layer):
    """One method of a model as a layer, so that `to_static` need not replace it on the model."""

    def __init__(self, model: paddle.nn.Layer, is_step: bool) -> None:
        super().__init__()
        self.model, self.is_step = model, is_step

    def forward(self, args: Any, kwargs: Any, structure: str) -> Any:  # to_static takes no *args
        # Paddle 2.6 reuses a trace for a dict with other keys, unless it has branched on them.
        if structure == "":
            return None
        if self.is_step:
            return self.model.training_step(*args, **kwargs)
        return self.model(*args, **kwargs)


def _without_gathering() -> AbstractContextManager[None]:
    scope = MicroBatch.current
    return patched(scope, "refusal", IN_A_GRAPH) if scope else nullcontext()


def _run_compiled(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # A hash, because Paddle 3 puts the text through `format`, which fails on braces.
    structure = str(hash(repr(tree.map_leaves(lambda _: 0, (args, kwargs)))))
    with working_super(), gradients_kept(), _without_gathering():
        return method(*tree.map_leaves(for_executor, (args, kwargs)), structure)


def _takes_in_order(loss: Callable[..., Any] | None, keys: Any) -> bool:
    """Whether the loss needs an argument for each of several label keys, under other names."""
    if loss is None or not isinstance(keys, (list, tuple)) or len(keys) < 2:
        return False
    found = [a for a in parameters(loss).values() if a.name != WEIGHT_KEY][1:]
    needed = [a.name for a in found if a.default is a.empty and a.kind < a.VAR_POSITIONAL]
    placed = all(key == name or key not in needed for key, name in zip(keys, needed, strict=False))
    return len(needed) == len(keys) and placed and needed != list(keys)


class Objective(paddle.nn.Layer):
    """The model and its loss as one layer, from a batch to a `StepOutput`.

    The arguments are the Trainer's.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        loss: Function | Sequence[Function] | Mapping[str, Function] | None,
        compile: bool,
        labels: str | Sequence[str] | int | None = None,
    ):
        super().__init__()
        self.model = model
        self.has_step = has_method(model, "training_step")
        self.has_validation_step = has_method(model, "validation_step")
        has_method(model, "predict_step")  # for its check of the arguments
        if self.has_step and loss is not None:
            raise ConfigError("the model's training_step computes the loss, so leave out loss=")
        loss = as_one(loss)
        own = getattr(model, "loss", None)
        function = loss if loss is not None else own if callable(own) else None
        self.loss_function = function  # a layer's parameters and mode follow the model's
        step = "training_step" if self.has_step else None
        self.loss = self.validation_loss = Loss(function, step)
        if self.has_validation_step:
            self.validation_loss, self.loss.optional_output = Loss(None, "validation_step"), True
        takes_turns = self.has_step and TURN in parameters(model.training_step)
        self.turns = Turns(self.loss) if takes_turns else None
        #: Whether the script has asked for metrics, and not left them to the default.
        self.has_metrics = False
        self.compiles = compile
        self.group = Group()  # of the ranks, once they have met
        if compile:
            self.compiled_forward = paddle.jit.to_static(_Method(model, is_step=False))
            self.compiled_step = paddle.jit.to_static(_Method(model, is_step=True))
        self.fields = Fields(model, labels)
        self._own_loss = OwnLoss(self.loss, self.fields.forward, model)
        self._labels_in_order = _takes_in_order(function, labels)

    def infer(self, roles: Roles, inputs: Any) -> Any:
        """The prediction for `inputs`, which `roles` has selected from a batch."""
        with MicroBatch(self.group, 0):
            if isinstance(roles, WholeBatch):
                return self.model.predict_step(own_copy(inputs))
            return self._output(roles, inputs, {}, self.compiles)

    def _output(self, roles: Roles, inputs: Any, labels: dict[str, Any], compiled: bool) -> Any:
        self.fields.seen.add(inputs)
        args, kwargs = roles.arguments(inputs)
        kwargs.update(labels)
        try:
            if not compiled:
                return self.model(*args, **kwargs)
            return _run_compiled(self.compiled_forward, args, kwargs)
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            forward = self.fields.forward
            if not roles.whole or forward.takes_dict:
                raise
            raise DataError(
                f"{forward} got the fields {roles.args} as one dict, since none has the name of "
                f"its argument, and failed. If just one of them is the input, call its key "
                f"{forward.names[0]!r}. It said: {error}"
            ) from error

    def used(self, batch: Any) -> Any:
        """`batch` with None for each field that neither the model nor the loss gets."""
        roles = None if self.has_step else self.fields.labelled(batch, self.training)
        if not roles or not roles.named:
            return batch
        return {**as_dict(batch), **dict.fromkeys(roles.unused)}

    def evaluate(self, batch: Any, rows: int) -> list[StepOutput]:
        """What a batch adds to an evaluation: one outcome, or one for each optimizer's turn."""

        def outcome(turn: int | None) -> StepOutput:
            with MicroBatch(self.group, rows):
                return self(batch, turn)

        if self.turns is None or self.has_validation_step:
            return [outcome(None)]
        return self.turns.evaluated([*map(outcome, range(len(self.turns.losses)))], rows)

    def describe_loss(self) -> str:
        """A few words for the summary."""
        return "from forward, or else " * self._own_loss.is_open + self.loss.describe()

    def loss_of(self, turn: int | None) -> Loss:
        """The training loss in an optimizer's `turn`. That is None if one loss serves all."""
        return self.loss if self.turns is None or turn is None else self.turns.losses[turn]

    def forward(self, batch: Any, turn: int | None = None) -> StepOutput:
        """The loss of a labelled batch, with the output and the label for the metrics."""
        outcome = self._outcome(batch, turn)
        if (scope := gathered()) and not scope.closed and outcome.loss is not None:
            # A loss that needs no trace, such as the default one, is one mean.
            return across_ranks(scope, outcome, (as_mean(outcome, scope.rows),))
        return outcome

    def _outcome(self, batch: Any, turn: int | None) -> StepOutput:
        if self.has_validation_step and not self.training:
            step, weights = self.model.validation_step, weights_of(batch)
            return self.validation_loss.of_step(step, own_copy(batch), weights)
        if self.has_step:
            return self._step(batch, turn)
        roles: Any = self.fields.labelled(batch, self.training)
        if roles.named:
            batch = as_dict(batch)
        inputs = roles.select(batch)
        if self.training in self._own_loss.possible:
            run = partial(self._output, roles, inputs)
            if outcome := self._own_loss(
                run, roles, batch, self.compiles, self.has_metrics, self.training
            ):
                return outcome
        output = self._output(roles, inputs, {}, self.compiles)
        label = roles.label(batch)
        if self._labels_in_order and roles.named:
            label = tuple(label.values())
        weights = batch[WEIGHT_KEY] if roles.weighted else None
        if type(label) is Mixed:
            return mixed_loss(self.loss, output, label, weights)
        return self.loss(output, label, weights)

    def _step(self, batch: Any, turn: int | None) -> StepOutput:
        index = {} if turn is None else {TURN: turn}
        step = partial(self.model.training_step, **index)
        compiled = partial(self._compiled_step, index) if self.compiles else None
        is_new = self.fields.is_new(batch, self.training)
        with (
            self.fields.watching_step(batch, self.training) if is_new else nullcontext(),
            _without_gathering() if self.compiles else nullcontext(),
            before_updates(partial(refuse_own_update, self.model)),
        ):
            outcome = self.loss_of(turn).of_step(
                step, own_copy(batch), weights_of(batch), compiled, eager=is_new
            )
        if roles := self.fields.labelled(batch, self.training):
            self.fields.seen.add(roles.select(as_dict(batch) if roles.named else batch))
        if self.turns and turn is not None and self.has_metrics:
            self.turns.check_output(outcome, turn)
        return outcome

    def _compiled_step(self, index: dict[str, int], batch: Any) -> Any:
        return _run_compiled(self.compiled_step, (batch,), index)
