"""The parameter-server modes in which workers do not wait for each other."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.compat.direct_update import clipped
from fleettrain.compat.optimizer import load_optimizer_state, optimizer_state
from fleettrain.compat.optimizer_settings import learning_rate_factor, parameter_groups
from fleettrain.compat.tensors import gradient
from fleettrain.data.plan import Batch
from fleettrain.sparse.service.connection import Connection
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.training.cache import Cache
from fleettrain.sparse.training.dense import Blocks
from fleettrain.sparse.training.learner import rule_for
from fleettrain.strategies.engine import Agreement, Record, StepLoss
from fleettrain.strategies.parameter_server import ParameterServer
from fleettrain.strategies.with_tables import WithTables


class Unsynchronized(WithTables):
    """During `fit` the servers hold the dense parameters too.

    Workers count the same steps, each at its own pace, and one that has run out of rows takes empty
    steps. So all can stop, evaluate or save at the same step, and they meet only for that.
    """

    job: Connection

    def __init__(self, options: ParameterServer) -> None:
        self.options, self.mode, self.tls = options, options.mode, options.tls
        self._in_fit = False

    @contextmanager
    def training(self) -> Iterator[None]:
        with super().training():
            if self.group.rank == 0:
                self.job.client.ask({0: ("reschedule",)})
            # The upload waits for the first step, as callbacks may restore or change the weights.
            self._boundary, self._uploaded, self._saving, self._in_fit = 0, False, False, True
            try:
                with self.hosted():
                    yield
            finally:
                self._in_fit = False

    @abstractmethod
    def hosted(self) -> Any:
        """Surrounds `fit` with whatever this mode keeps on the servers."""

    @abstractmethod
    def upload(self) -> None:
        """On the main worker: give the servers the dense parameters."""

    @abstractmethod
    def pull(self) -> None:
        """Take the dense parameters from the servers."""

    def push(self) -> None:
        """Send whatever this worker has learned and not yet sent."""

    def agree(self, has_data: bool, rows: int, requests: set[str]) -> Agreement:
        if not self._uploaded:
            if self.group.rank == 0:
                self.upload()
            self.group.barrier()
            self.pull()
            self._uploaded = True
        self._boundary += 1
        operation = "agree", self._boundary, has_data, sorted(requests)
        any_data, asked = self.job.client.ask({0: operation})[0]
        return Agreement(any_data, rows * self.group.size, frozenset(asked))

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        if self._saving:  # the main worker may still be reading the tables
            self.group.barrier()
            self._saving = False
        last_loss = self.state.loss
        loss = super().step(batches, sum(batch.rows for batch in batches), record)
        if loss.weight == 0:
            self.state.skipped = False  # or this worker's learning rate would fall behind
            return StepLoss(last_loss, 0)
        return loss

    def synchronize(self) -> None:
        if self._in_fit and self._uploaded:
            self.push()
            self.job.client.flush()
            self.group.barrier()
            self.pull()
            for learner in self.tables.learners.values():
                if learner.adapter:
                    learner.adapter.stale = True
            self.tables.sync_weights()
            self.group.barrier()
        super().synchronize()

    def state_dict(self) -> dict[str, Any]:
        self._saving = True
        return super().state_dict()

    def load_parts(self, parts: Iterable[Any]) -> None:
        super().load_parts(parts)
        self._uploaded = False

    def dense_by_path(self) -> dict[str, Any]:
        dense = {id(parameter) for parameter in self.parameters}
        return {path: p for path, p in self.state.model.named_parameters() if id(p) in dense}


class Async(Unsynchronized):
    """The servers run the optimizer, on each worker's gradients as they come."""

    @contextmanager
    def hosted(self) -> Iterator[None]:
        optimizer, dense = self.state.optimizer, self.dense_by_path()
        self._blocks: list[tuple[dict[str, Any], list[Blocks]]] = []
        for group in parameter_groups(optimizer):
            members = {id(parameter) for parameter in group["params"]}
            alike: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
            for path, parameter in dense.items():
                if id(parameter) in members:
                    rule = rule_for(optimizer, group, parameter)
                    alike[rule, learning_rate_factor(optimizer, parameter)][path] = parameter
            self._blocks.append((group, [Blocks(each, self.job.open) for each in alike.values()]))
        yield
        if self._uploaded:  # so that the optimizer can go on, under any strategy
            load_optimizer_state(optimizer, self.state.model, self._optimizer_state())
        self.group.barrier()

    def _each(self) -> Iterator[tuple[Blocks, Rule]]:
        for group, all_blocks in self._blocks:
            for blocks in all_blocks:
                first = next(iter(blocks.parameters.values()))
                yield blocks, rule_for(self.state.optimizer, group, first)

    def _optimizer_state(self) -> dict[str, Any]:
        state = optimizer_state(self.state.optimizer, self.state.model)
        for blocks, rule in self._each():
            state["slots"].update(blocks.slots(rule))
        return state

    def upload(self) -> None:
        slots = optimizer_state(self.state.optimizer, self.state.model)["slots"]
        for blocks, rule in self._each():
            blocks.upload(rule, slots)

    def pull(self) -> None:
        for _, all_blocks in self._blocks:
            for blocks in all_blocks:
                blocks.pull()

    def update_dense(self) -> None:
        found = {}
        for group, _ in self._blocks:
            pairs = [(p, g) for p in group["params"] if (g := gradient(p)) is not None]
            with paddle.no_grad():
                pairs = clipped(group["grad_clip"], pairs)
            found.update({id(p): g for p, g in pairs if not p.stop_gradient})
        for blocks, rule in self._each():
            gradients = [found.get(id(parameter)) for parameter in blocks.parameters.values()]
            blocks.push(gradients, rule, self.options.delay_compensation)
        self.pull()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, **self._optimizer_state()} if self.group.rank == 0 else state


class Geo(Unsynchronized):
    """Each worker runs the optimizer, and every few steps exchanges its changes."""

    @contextmanager
    def hosted(self) -> Iterator[None]:
        dense, learners = self.dense_by_path(), list(self.tables.learners.values())
        self._blocks = [Blocks(dense, self.job.open)] if dense else []
        self._caches = [Cache(each.lookup.table, each.initial) for each in learners]
        for learner, cache in zip(learners, self._caches, strict=True):
            learner.lookup.table = cache
        try:
            yield
        finally:
            for learner, cache in zip(learners, self._caches, strict=True):
                learner.lookup.table = cache.remote

    def upload(self) -> None:
        for blocks in self._blocks:
            blocks.upload(None, {})

    def pull(self) -> None:
        for blocks in self._blocks:
            blocks.pull(with_usage=True)

    def push(self) -> None:
        for cache in self._caches:
            cache.exchange()
        for blocks in self._blocks:
            blocks.merge()

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        loss = super().step(batches, rows, record)
        if (self.state.step + 1) % self.options.geo_steps == 0:
            with self.state.hooks.around("around_communication"):
                self.push()
                self.pull()
        return loss

    def load_parts(self, parts: Iterable[Any]) -> None:
        super().load_parts(parts)
        for cache in self._caches if self._in_fit else ():
            cache.reset()
