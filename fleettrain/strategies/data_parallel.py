"""Data-parallel training on `paddle.DataParallel`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from fleettrain.compat.reducer import reducer_for
from fleettrain.compat.tensors import gradient, zero_gradient
from fleettrain.data.plan import Batch
from fleettrain.errors import ConfigError, check_counts
from fleettrain.strategies.engine import Record, StepLoss, Strategy
from fleettrain.strategies.local import Local
from fleettrain.strategies.sharded import Sharded
from fleettrain.strategies.sync_batch_norm import SyncBatchNorm


class DataParallel(Local):
    """Every rank holds the model, and gradients are averaged by the rows that each rank saw.

    A step of one pass on every rank exchanges gradients during the backward pass. Any other step
    runs under `no_sync` and exchanges them afterwards, because Paddle's reducer needs a backward
    pass on every rank, and overlooks a parameter that only an earlier pass used.

    Args:
        shard_optimizer: each rank keeps the optimizer's state for its share of the parameters.
        local_sgd_steps: ranks train alone, and average their weights after this many steps.
        sync_batch_norm: BatchNorm takes its statistics from the rows of all ranks.
    """

    _wrapper: Any = None
    _sharded: Sharded | None = None
    _norms: SyncBatchNorm | None = None

    def __init__(
        self,
        *,
        shard_optimizer: bool = False,
        local_sgd_steps: int | None = None,
        sync_batch_norm: bool = False,
    ) -> None:
        check_counts(local_sgd_steps=local_sgd_steps)
        if local_sgd_steps and (shard_optimizer or sync_batch_norm):
            other = "shard_optimizer" if shard_optimizer else "sync_batch_norm"
            raise ConfigError(
                f"local_sgd_steps lets ranks train apart, and {other} needs them to take "
                "every step together. Leave out one of the two."
            )
        self.shard_optimizer, self.sync_batch_norm = shard_optimizer, sync_batch_norm
        self.local_sgd_steps = local_sgd_steps

    def for_job(self, alone: bool, tables: bool) -> Strategy:
        if type(self) is not DataParallel:  # a subclass's own step must not be swapped away
            return super().for_job(alone, tables)
        if self.local_sgd_steps and not alone:
            if tables:
                raise ConfigError(
                    "local_sgd_steps cannot average sparse tables, or use servers. "
                    "ParameterServer(mode='geo') is the equivalent that can."
                )
            from fleettrain.strategies.local_sgd import LocalSGD

            return LocalSGD(self.local_sgd_steps)
        if not tables:
            return self
        from fleettrain.strategies.parameter_server import ParameterServer

        served = ParameterServer()
        served.shard_optimizer, served.sync_batch_norm = self.shard_optimizer, self.sync_batch_norm
        return served

    def describe(self) -> str:
        options = ["sharded optimizer"] * self.shard_optimizer
        options += ["synchronised BatchNorm"] * self.sync_batch_norm
        return ", ".join([super().describe(), *(options if self.group.size > 1 else ())])

    @contextmanager
    def training(self) -> Iterator[None]:
        with super().training(), ExitStack() as options:
            if self.group.size > 1:
                if self.local_sgd_steps:
                    raise ConfigError("a subclass of DataParallel cannot take local_sgd_steps")
                if self.shard_optimizer:
                    self._sharded = Sharded(self.state, self.updater.started, self.parameters)
                    self.updater = self._sharded
                    options.enter_context(self._sharded.applied())
                if self.sync_batch_norm:
                    self._norms = SyncBatchNorm(self.state)
                    options.enter_context(self._norms.applied())
                self._trainable = [p for p in self.parameters if not p.stop_gradient]
                self.group.barrier()
                with self.group.watched():
                    if self._trainable:  # a model may be nothing but sparse tables
                        self._wrapper = reducer_for(self._trainable, self.group.size)
            try:
                yield
            finally:
                self._wrapper = self._sharded = self._norms = None

    def differentiate(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        # BatchNorm's exchanges must not mix with the reducer's.
        possible = self.state.accumulate == 1 and self._wrapper is not None and not self._norms
        self._overlap = None if possible else False
        with self.group.watched(), self._norms.step() if self._norms else nullcontext():
            return super().differentiate(batches, rows, record)

    def loss_scale(self, share: float) -> float:
        return share * self.group.size  # the exchange divides by the world size

    def _vote(self, has_loss: bool) -> None:
        """Decide, once in a step, whether gradients travel during the backward pass."""
        if self._overlap is None:
            # The reducer knows only the parameters that were trainable when it was built.
            same = len(self._trainable) == sum(not p.stop_gradient for p in self.parameters)
            ready = has_loss and same and not any(p.stop_gradient for p in self._trainable)
            with self.state.hooks.around("around_communication"):
                self._overlap = self.group.count(ready)[0] == self.group.size

    def backward(self, loss: paddle.Tensor) -> None:
        if self._norms:
            self._norms.begin_backward()
        if self._wrapper is None:
            return super().backward(loss)
        self._vote(has_loss=not loss.stop_gradient)
        with nullcontext() if self._overlap else self._wrapper.no_sync():
            return super().backward(self._wrapper(loss))

    def reduce(self, loss_sum: float, weight: float) -> tuple[float, float]:
        if self.group.size == 1:
            return loss_sum, weight
        if self._norms:
            self._norms.end_passes()
        self._vote(has_loss=False)
        with self.state.hooks.around("around_communication"):
            parameters = [] if self._overlap else self.parameters
            used = [gradient(p) is not None for p in parameters]
            loss_sum, weight, *users = self.group.sum([loss_sum, weight, *used])
            for parameter, here, anywhere in zip(parameters, used, users, strict=True):
                if anywhere and not here:
                    zero_gradient(parameter)
            if any(users):
                fused_allreduce_gradients(parameters, None)
        return loss_sum, weight

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return self._sharded.gathered(state) if self._sharded else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(self._sharded.share_of(state_dict) if self._sharded else state_dict)
