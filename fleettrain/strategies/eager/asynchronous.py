"""The parameter-server modes in which workers do not wait for each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.data.plan import Batch
from fleettrain.sparse.training.dense import Blocks
from fleettrain.sparse.training.tables import Tables
from fleettrain.strategies.eager.exchange import Exchange
from fleettrain.strategies.eager.on_servers import ServerUpdate, by_path
from fleettrain.strategies.eager.tables import Placement
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.engine import Agreement, Context, StepLoss


class Async(Exchange):
    """During `fit` the servers hold the dense parameters too, and each worker steps alone.

    Workers count the same steps, each at its own pace, and one that has run out of rows takes empty
    steps. So all can stop, evaluate or save at the same step, and they meet only for that.
    """

    in_lockstep = False
    apart = "in training with mode='async' or 'geo', whose workers do not wait for each other"

    def __init__(self, context: Context, placement: Placement) -> None:
        super().__init__(context)
        self._placement, self._uploaded = placement, False

    @property
    def _tables(self) -> Tables:
        assert self._placement.tables
        return self._placement.tables

    @contextmanager
    def training(
        self, parameters: list[paddle.Tensor], updates: Sequence[Update]
    ) -> Iterator[None]:
        self._connection = self._placement.connect()
        self._hosted = [update for update in updates if isinstance(update, ServerUpdate)]
        if self.state.is_main:
            self._connection.reschedule()
        self._boundary, self._saving = 0, False
        try:
            yield
        finally:
            self._uploaded = False

    def _upload(self) -> None:
        for update in self._hosted:
            update.upload()

    def _pull(self) -> None:
        for update in self._hosted:
            update.pull()

    def _push(self) -> None:
        """Send whatever this worker has learned and not yet sent."""

    def agree(self, has_data: bool, rows: int, requests: set[str]) -> Agreement:
        if not self._uploaded:  # only now, as callbacks may have restored or changed the weights
            if self.state.is_main:
                self._upload()
            self.state.group.barrier()
            self._pull()
            self._uploaded = True
        self._boundary += 1
        any_data, asked = self._connection.agree(self._boundary, has_data, requests)
        return Agreement(any_data, rows * self.state.world_size, frozenset(asked))

    def begin_step(self, batches: list[Batch], rows: int) -> int:
        if self._saving:  # the main worker may still be reading the tables
            self.state.group.barrier()
            self._saving = False
        self._last_loss = self.state.loss
        return sum(batch.rows for batch in batches)

    def end_step(self, loss: StepLoss) -> StepLoss:
        if loss.weight == 0:
            self.state.skipped = False  # or this worker's learning rate would fall behind
            return StepLoss(self._last_loss, 0)
        return loss

    def synchronize(self) -> None:
        if self._uploaded:
            self._push()
            self._connection.flush()
            self.state.group.barrier()
            self._pull()
            self._tables.mark_stale()
            self._tables.sync_weights()
            self.state.group.barrier()

    def saved(self, optimizer: dict[str, Any]) -> dict[str, Any]:
        self._saving = True
        return optimizer

    def parts_loaded(self) -> None:
        self._uploaded = False


class Geo(Async):
    """Each worker runs the optimizer itself, and every few steps exchanges its changes."""

    @contextmanager
    def training(
        self, parameters: list[paddle.Tensor], updates: Sequence[Update]
    ) -> Iterator[None]:
        self.sum_scale = self.state.world_size  # as merging averages the workers' changes
        with super().training(parameters, updates), self._tables.cached():
            dense = by_path(self.state.model, parameters)
            self._blocks = [Blocks(dense, self._connection.open)] if dense else []
            yield

    def _upload(self) -> None:
        for blocks in self._blocks:
            blocks.upload(None, {})

    def _pull(self) -> None:
        for blocks in self._blocks:
            blocks.pull(with_usage=True)

    def _push(self) -> None:
        self._tables.exchange()
        for blocks in self._blocks:
            blocks.merge()

    def end_step(self, loss: StepLoss) -> StepLoss:
        if (self.state.step + 1) % self._placement.options.geo_steps == 0:
            with self.context.hooks.around("around_communication"):
                self._push()
                self._pull()
        return super().end_step(loss)
