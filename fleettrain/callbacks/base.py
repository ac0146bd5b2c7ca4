"""The hooks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import paddle

from fleettrain.core.state import State

Around = AbstractContextManager[Any]


class StandIn(NamedTuple):
    """What a static graph does in place of a callback's hooks. Empty, it just leaves them out.

    Attributes:
        amp: fleet's `amp_configs`, to train in mixed precision.
        keep_loss_scale: with `amp`, is given the loss scale after each update.
        recompute: the layers whose activations are computed again for the backward pass.
        needs_weights: the callback reads or sets the weights between steps, which Paddle's own
            parameter server cannot offer.
    """

    amp: Mapping[str, Any] | None = None
    keep_loss_scale: Callable[[float], None] | None = None
    recompute: Sequence[paddle.nn.Layer] = ()
    needs_weights: bool = False


class Callback:
    """Override the hooks that you need. They run on every rank, in the order of `callbacks=`.

    An `around_` hook returns a context manager, most easily through `contextlib.contextmanager`.
    Every hook takes the run's `State`.

    Example:
        class StopWhenSmall(Callback):
            def on_step_end(self, state):
                if state.loss < 0.01:
                    state.stop()

        Trainer(model, callbacks=[StopWhenSmall()]).fit(data, epochs=100)
    """

    def around_fit(self, state: State) -> Around:
        """All of `fit`. The place to alter the model or the optimizer, and to undo that."""
        return nullcontext()

    def on_restore(self, state: State) -> None:
        """The place for `state.restore`, so that every `on_fit_start` sees the resumed run."""

    def on_fit_start(self, state: State) -> None:
        """Training is about to begin or to resume."""

    def on_epoch_start(self, state: State) -> None:
        """Also called on resuming in the middle of an epoch."""

    def around_data(self, state: State) -> Around:
        """The wait for the batches of a step."""
        return nullcontext()

    def on_boundary(self, state: State) -> None:
        """Between steps and after each epoch, and within validation if something is requested.

        All ranks are at the same step and see the same `state.requests` and `state.stopping`, so
        this is the place for `state.snapshot`.
        """

    def on_step_start(self, state: State) -> None:
        """Before the first forward pass of a step."""

    def on_batch(self, state: State) -> None:
        """May replace `state.batch`, with as many rows. In training, for each micro-batch.

        A rank is not told of one in which it has no rows. The tensors may lie in the script's own
        arrays, so make new ones and do not write into them.
        """

    def around_forward(self, state: State) -> Around:
        """The model and the loss, in training, evaluation and prediction."""
        return nullcontext()

    def on_backward_start(self, state: State) -> None:
        """May replace `state.backward_loss`, the tensor that is about to be differentiated."""

    def around_backward(self, state: State) -> Around:
        """One backward pass, with the communication that overlaps it."""
        return nullcontext()

    def around_communication(self, state: State) -> Around:
        """Waiting for the other ranks, and exchanging gradients with them."""
        return nullcontext()

    def on_gradients(self, state: State) -> None:
        """`state.gradients()` are complete, and not yet clipped. May call `state.skip_update`.

        If the optimizers take turns, this and the other hooks within a step run in each turn.
        """

    def around_update(self, state: State) -> Around:
        """Clipping and the optimizer's update."""
        return nullcontext()

    def on_step_end(self, state: State) -> None:
        """`state.step` now counts this step, and `state.loss` is its loss."""

    def around_eval(self, state: State) -> Around:
        """Any use of the trained weights: validation, `evaluate`, `predict`, `save`, `export`.

        A checkpoint also keeps the weights that it finds here, for `trainer.load`.
        """
        return nullcontext()

    def on_eval_end(self, state: State) -> None:
        """`state.metrics` holds the results, with `val_` in `fit`, the same on every rank.

        The model is still as it was evaluated.
        """

    def on_epoch_end(self, state: State) -> None:
        """`state.metrics` is the epoch's entry in the history, the same on every rank."""

    def on_results(self, state: State) -> None:
        """`state.metrics` is a new entry in the history: of an epoch, or of a validation in one."""

    def on_fit_end(self, state: State) -> None:
        """Training has ended without an error."""

    def on_exception(self, state: State) -> None:
        """`state.exception` is about to leave `fit`. Other ranks may not be here."""

    def for_static_graph(self, state: State) -> StandIn:
        """What stands in for `around_forward`, `on_backward_start` and `on_gradients` in `Static`.

        Those hooks cannot run inside a graph, so `Static` refuses a class that overrides one of
        them and not this method. It is called for each graph that is built.
        """
        return StandIn()

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints should keep: numbers, strings, arrays, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back, on every rank, what `state_dict` returned on the main rank."""
