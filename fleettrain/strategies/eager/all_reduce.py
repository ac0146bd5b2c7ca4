"""Data-parallel training on `paddle.DataParallel`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import paddle
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from fleettrain.compat.reducer import reducer_for
from fleettrain.compat.tensors import gradient, zero_gradient
from fleettrain.core.gathering import gathered
from fleettrain.strategies.eager.exchange import Exchange
from fleettrain.strategies.eager.sync_batch_norm import SyncBatchNorm
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.engine import Context, Totals


class AllReduce(Exchange):
    """Averages the gradients of all ranks in every step.

    A step of one micro-batch on every rank exchanges them during the backward pass. Any other step
    runs under `no_sync` and exchanges them afterwards, because Paddle's reducer needs a backward
    pass on every rank, and overlooks a parameter that only an earlier micro-batch used.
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
        group.barrier()
        with group.watched():  # a model may be nothing but sparse tables
            self._wrapper: Any = (
                reducer_for(self._trainable, group.size) if self._trainable else None
            )
        with self._norms.applied() if self._norms else nullcontext():
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        # BatchNorm's exchanges must not mix with the reducer's.
        possible = self.context.accumulate == 1 and self._wrapper is not None and not self._norms
        self._overlap = None if possible else False
        with self.state.group.watched(), self._norms.step() if self._norms else nullcontext():
            yield

    def _vote(self, has_loss: bool) -> None:
        """Decide, once in a step, whether gradients travel during the backward pass."""
        if self._overlap is None:
            # The reducer knows only the parameters that were trainable when it was built.
            same = len(self._trainable) == sum(not p.stop_gradient for p in self.parameters)
            has_loss = has_loss and not gathered()  # whose exchanges must not mix with it either
            ready = has_loss and same and not any(p.stop_gradient for p in self._trainable)
            with self.context.hooks.around("around_communication"):
                self._overlap = self.state.group.count(ready)[0] == self.state.group.size

    def backward(self, loss: paddle.Tensor) -> None:
        if self._norms:
            self._norms.begin_backward()
        if self._wrapper is None:
            return super().backward(loss)
        self._vote(has_loss=not loss.stop_gradient)
        with nullcontext() if self._overlap else self._wrapper.no_sync():
            return super().backward(self._wrapper(loss))

    @property
    def gradients_are_complete(self) -> bool:
        return bool(self._overlap)

    def reduce(self, totals: Totals) -> Totals:
        if self._norms:
            self._norms.finish()
        self._vote(has_loss=False)
        with self.context.hooks.around("around_communication"):
            parameters = [] if self._overlap else self.parameters
            used = [gradient(p) is not None for p in parameters]
            sums = self.state.group.sum([*totals, *used])
            totals, users = Totals(*sums[: len(totals)]), sums[len(totals) :]
            for parameter, here, anywhere in zip(parameters, used, users, strict=True):
                if anywhere and not here:
                    zero_gradient(parameter)
            if any(users):
                fused_allreduce_gradients(parameters, None)
        return totals
