"""Data-parallel training on Paddle's reducer and collectives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import paddle

from fleettrain.compat.averaging import average_gradients
from fleettrain.compat.reducer import Reducer, reducer_for
from fleettrain.compat.tensors import gradient, zero_gradient
from fleettrain.core.gathering import gathered
from fleettrain.strategies.eager.exchange import Exchange
from fleettrain.strategies.eager.sync_batch_norm import SyncBatchNorm
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.engine import Context, Totals


def can_overlap(device: str) -> bool:
    """gloo would hold up the backward pass, and abort it if another rank were 30 s behind."""
    return device != "cpu"


class AllReduce(Exchange):
    """Averages the gradients of all ranks in every step.

    On a device, a step of one micro-batch on every rank exchanges them during the backward pass.
    Any other step does so afterwards, once the ranks know which parameters any of them has used.
    """

    adds_gradients = True

    def __init__(self, context: Context, sync_batch_norm: bool) -> None:
        super().__init__(context)
        self.scale = context.role.world_size  # Paddle divides the sum by it
        self._sync_batch_norm = sync_batch_norm

    def describe(self) -> str:
        return "data-parallel"

    @contextmanager
    def training(
        self, parameters: list[paddle.Tensor], updates: Sequence[Update]
    ) -> Iterator[None]:
        group, self.parameters = self.state.group, parameters
        self._trainable = [p for p in parameters if not p.stop_gradient]
        self._norms = SyncBatchNorm(self.context) if self._sync_batch_norm else None
        self._reducer: Reducer | None = None
        # BatchNorm's exchanges must not mix with the reducer's. A model may be nothing but tables.
        plain = self.context.accumulate == 1 and self._trainable and not self._norms
        if plain and can_overlap(self.state.device):
            group.barrier()
            with group.watched():
                self._reducer = reducer_for(self._trainable, group.size)
        self._sum_length = len(Totals()) + len(parameters)
        self.first_sum = 1 if self._reducer else self._sum_length
        with self._norms.applied() if self._norms else nullcontext():
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        self._overlap = None if self._reducer else False
        self._unused: list[paddle.Tensor] = []  # which the reducer has given zeros
        with self._norms.step() if self._norms else nullcontext():
            yield

    def _vote(self, has_loss: bool) -> None:
        """Decide, once in a step, whether gradients travel during the backward pass."""
        if self._overlap is None:
            # The reducer knows only the parameters that were trainable when it was built.
            same = len(self._trainable) == sum(not p.stop_gradient for p in self.parameters)
            has_loss = has_loss and not gathered()  # whose exchanges must not mix with it either
            ready = has_loss and same and not any(p.stop_gradient for p in self._trainable)
            group = self.state.group
            with self.context.hooks.around("around_communication"):
                self._overlap = group.expected_sum([ready]) == [group.size]
                group.expect_sum(self._sum_length)

    def backward(self, loss: paddle.Tensor) -> None:
        if self._norms:
            self._norms.begin_backward()
        self._vote(has_loss=not loss.stop_gradient)
        if not (self._overlap and self._reducer):
            return super().backward(loss)
        with (
            self.context.hooks.around("around_backward"),
            self._reducer.armed(self._trainable) as self._unused,
        ):
            loss.backward()

    @property
    def gradients_are_complete(self) -> bool:
        return bool(self._overlap)

    def reduce(self, totals: Totals) -> Totals:
        if self._norms:
            self._norms.finish()
        self._vote(has_loss=False)
        with self.context.hooks.around("around_communication"):
            unused = set(map(id, self._unused))
            used = [gradient(p) is not None and id(p) not in unused for p in self.parameters]
            sums = self.state.group.expected_sum([*totals, *used])
            totals, users = Totals(*sums[: len(totals)]), sums[len(totals) :]
            for parameter, here, anywhere in zip(self.parameters, used, users, strict=True):
                if not anywhere and id(parameter) in unused:
                    parameter.clear_gradient(False)
                elif anywhere and not (here or self._overlap):
                    zero_gradient(parameter)
            if any(users) and not self._overlap:
                average_gradients(self.parameters, self.state.group.size)
        return totals
