"""What a dynamic-graph step adds for a model with sparse tables."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import paddle

from fleettrain.data.plan import Batch
from fleettrain.distributed.role import Role
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.sparse.training.parts import load_parts, parts_of
from fleettrain.sparse.training.tables import Tables
from fleettrain.strategies.engine import Record, StepLoss
from fleettrain.strategies.local import Local
from fleettrain.utils.log import say
from fleettrain.utils.signals import uninterrupted

if TYPE_CHECKING:
    from fleettrain.core.state import State
    from fleettrain.sparse.service.connection import Connection


class WithTables(Local):
    """The tables are in this process, on dedicated servers, or sharded over the workers."""

    mode = "sync"
    tls: str | os.PathLike[str] | None = None
    job: Connection | None = None
    tables: Tables

    def describe(self) -> str:
        if self.job is None:
            return super().describe()
        count = self.job.client.size
        place = (
            f"{count} server{'s' * (count > 1)}" if self._dedicated else "a shard on each worker"
        )
        return f"parameter server ({self.mode}, {place})"

    def connect(self, state: State, role: Role) -> None:
        self.state, self._dedicated = state, bool(role.servers)
        sparse = bool(sparse_layers(state.model))
        if role.servers or (role.world_size > 1 and (sparse or self.mode != "sync")):
            from fleettrain.sparse.service import connection

            if role.kind == "server":
                connection.serve(role, self.tls)
            self.job = connection.connect(role, state.device, self.tls)
        super().connect(state, role)
        open_remote = self.job.open if self.job else None
        self.tables = Tables(state.model, state.seed, self.group, open_remote)
        if sparse and state.objective.compiles:
            state.objective.compiles = False
            if state.is_main:
                say("compile=True is left off: a sparse table cannot be part of a static graph")

    def dense_parameters(self) -> list[paddle.Tensor]:
        handles = {id(learner.handle) for learner in self.tables.learners.values()}
        return [p for p in super().dense_parameters() if id(p) not in handles]

    @contextmanager
    def training(self) -> Iterator[None]:
        joint = self.job is not None and self.mode == "sync"
        with super().training(), self.tables.training(self.state.optimizer, joint):
            yield

    @uninterrupted()
    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        self.tables.begin_step()
        loss = super().step(batches, rows, record)
        if self.state.skipped:
            self.tables.discard()
        if self.job:
            self.job.client.flush()
        return loss

    def reduce(self, loss_sum: float, weight: float) -> tuple[float, float]:
        self.tables.check_gradients()
        return super().reduce(loss_sum, weight)

    def gradients(self) -> list[paddle.Tensor]:
        return super().gradients() + self.tables.norms(1 / self.loss_scale(1))

    def gradients_are_finite(self) -> bool:
        faults = int(not self.tables.gradients_are_finite())
        if self.mode == "sync":  # each worker has only its own part of a table's gradient
            with self.state.hooks.around("around_communication"):
                (faults,) = self.group.count(faults)
        return not faults and super().gradients_are_finite()

    def update(self) -> None:
        self.tables.update(1 / self.loss_scale(1))
        self.update_dense()

    def update_dense(self) -> None:
        super().update()

    def synchronize(self) -> None:
        self.tables.sync_weights()
        super().synchronize()

    def parts(self, with_optimizer: bool) -> Iterator[Any]:
        return parts_of(self.tables, with_optimizer)

    def load_parts(self, parts: Iterable[Any]) -> None:
        load_parts(self.tables, parts)
