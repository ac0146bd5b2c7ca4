"""A step as runs of an Executor."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle

from fleettrain.compat.tensors import all_finite, assign, to_numpy
from fleettrain.core.loss import StepOutput
from fleettrain.data.plan import Batch
from fleettrain.distributed.role import Role
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.strategies.engine import Record, StepLoss, Strategy
from fleettrain.strategies.resolve import choose_strategy
from fleettrain.strategies.static import options
from fleettrain.strategies.static.compat import static_fleet, static_graph
from fleettrain.strategies.static.compat.static_graph import Memory
from fleettrain.strategies.static.compat.static_strategy import options_set
from fleettrain.strategies.static.graph import Graph
from fleettrain.strategies.static.trace import Traces, statistics_kept
from fleettrain.utils import tree
from fleettrain.utils.log import say

if TYPE_CHECKING:
    from fleettrain.core.state import State


class _Pass(NamedTuple):
    batch: Batch
    outcome: StepOutput
    weight: float


class Static(Strategy):
    """Trains the model as a static graph, with the options of a `fleet.DistributedStrategy`.

    The graph works in the memory of the user's own model and optimizer. So all that happens between
    steps, such as callbacks, evaluation and checkpoints, is as with any other strategy.
    """

    def __init__(self, fleet_strategy: Any = None) -> None:
        kind = paddle.distributed.fleet.DistributedStrategy
        if fleet_strategy is not None and not isinstance(fleet_strategy, kind):
            raise ConfigError(f"Static takes a fleet.DistributedStrategy, not {fleet_strategy!r}")
        self.fleet_strategy = fleet_strategy
        self._strategy: Any = None  # what fleet gets, during `fit`
        self._apart = False  # local SGD has let the ranks' weights drift

    def describe(self) -> str:
        asked = sorted(options_set(self.fleet_strategy) - options.SERVER_OPTIONS)
        return ", ".join(["static graph", *asked])

    def connect(self, state: State, role: Role) -> None:
        given = self.fleet_strategy
        self._sums_passes = False
        if given and given.gradient_merge:
            steps = given.gradient_merge_configs["k_steps"]
            if steps < 1 or state.accumulate not in (1, steps):
                raise ConfigError(
                    f"gradient_merge has k_steps={steps} and the Trainer accumulate="
                    f"{state.accumulate}. They mean the same, so give one count of 1 or more."
                )
            state.accumulate, self._sums_passes = steps, not given.gradient_merge_configs["avg"]
        return super().connect(state, role)

    def _replacement(self, state: State, role: Role) -> Strategy | None:
        """The strategy for a job with servers, or for sparse tables without them."""
        if role.servers:
            if static_graph.PIR:
                raise ConfigError(
                    f"Paddle {paddle.__version__} has no parameter server of its own for Static "
                    "to run. Use strategy=ParameterServer()."
                )
            from fleettrain.strategies.static.paddle_server import PaddleServer

            return PaddleServer(self.fleet_strategy)
        if not sparse_layers(state.model):
            return None
        asked = options_set(self.fleet_strategy)
        for option in sorted(asked - options.SERVER_OPTIONS if role.world_size == 1 else asked):
            raise options.refuse(option, "without servers, a sparse model runs as a dynamic graph")
        if state.is_main:
            say("Static needs servers for a sparse table, so this run uses the dynamic graph")
        return choose_strategy(None, role, state.model)

    @contextmanager
    def training(self) -> Iterator[None]:
        state = self.state
        options.check_run(state)
        self._strategy = strategy = options.resolve(self.fleet_strategy, state)
        self._local_sgd = bool(strategy and strategy.localsgd)
        self._amp = options.built_in(state, "AMP") if strategy and strategy.amp else None
        self._memory = memory = Memory()
        self._graphs = Traces(state, lambda data: Graph(state, strategy, memory, data))
        try:
            yield
        finally:
            del self._memory, self._graphs
            self._apart = False

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        state, memory = self.state, self._memory
        memory.lend()
        while True:
            graph, passes = self._differentiate(batches, rows)
            counted = [each for each in passes if each.weight]
            with state.hooks.around("around_communication"):
                total, weight, weightless = self.group.sum(
                    [
                        sum(each.outcome.loss.item() * each.weight for each in counted),
                        sum(each.weight for each in counted),
                        len(passes) - len(counted),
                    ]
                )
            if not weightless:
                break
            # A mean over nothing may have put NaN into the gradients, so start again without it.
            batches = [each.batch for each in counted]
            for name in graph.gradients:
                memory.get(name).zero_()
            if not weight:
                break
        for each in counted:
            record(each.outcome, each.batch.rows)
        state.loss = total / weight if weight else 0.0
        if weight:
            names = () if self._amp else graph.gradients  # fleet's AMP skips its own overflows
            self.check_finite(state.loss, all_finite([memory.get(name) for name in names]))
            self._update(graph, rows / weight)
        else:
            state.skip_update()
        memory.take_back()
        return StepLoss(state.loss, weight)

    def _differentiate(self, batches: list[Batch], rows: int) -> tuple[Graph, list[_Pass]]:
        """Leave the gradients of the weighted losses, over `rows`, in the graph's memory."""
        state, passes = self.state, []
        # The exchange divides by the world size.
        share = self.group.size / (
            state.settings["global_batch_size"] if self._sums_passes else rows
        )
        with self.group.watched():
            borrowed = self._borrow(batches)
            first = self._graphs.get(batches[0].data if batches else borrowed)
            # This is also the barrier that gloo needs, as tracing may take longer than it waits.
            mark = zlib.crc32(" ".join(first.gradients).encode())
            with state.hooks.around("around_communication"):
                alike = self.group.count(mark)[0] == mark * self.group.size
            graphs = [first, *(self._graphs.get(batch.data) for batch in batches[1:])]
            if not alike or any(graph.gradients != first.gradients for graph in graphs):
                raise ConfigError(
                    "under Static, all batches of a step must train the same parameters, but the "
                    "model takes other branches for some. Use the default strategy."
                )
            with state.hooks.around("around_backward"):
                for graph, batch in zip(graphs, batches, strict=False):
                    outcome = graph.run_pass(
                        batch.data, share * (1 if graph.states_weight else batch.rows)
                    )
                    weight = batch.rows if outcome.weight is None else float(outcome.weight)
                    passes.append(_Pass(batch, outcome, weight))
                if not batches:
                    with statistics_kept(state.model):
                        first.run_pass(borrowed, 0.0)
        return first, passes

    def _borrow(self, batches: list[Batch]) -> Any:
        """Another rank's batch, on which a rank without rows runs the graph with a factor of 0."""
        group = self.group
        with self.state.hooks.around("around_communication"):
            if group.count(bool(batches))[0] == group.size:
                return None
            busy = group.sum([bool(batches) and rank == group.rank for rank in range(group.size)])
            own = tree.map_leaves(_on_host, batches[0].data) if batches else None
            data = group.broadcast(own, busy.index(1))
        return tree.map_leaves(
            lambda leaf: paddle.to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, data
        )

    def _update(self, graph: Graph, correction: float) -> None:
        state, memory = self.state, self._memory
        with state.hooks.around("around_update"), self.group.watched():
            if correction != 1:  # the passes stated their own weights, whose sum was not known
                for name in graph.gradients:
                    memory.get(name).scale_(correction)
            memory.set_rate(state.optimizer.get_lr(), graph.dtype)
            if self._strategy:
                static_fleet.set_counters(memory, self._strategy, state.step + 1)
            graph.update()
            if self._amp:  # for its checkpoint
                self._amp.scale = memory.get(static_fleet.LOSS_SCALE).item()
        self._apart = self._local_sgd

    def synchronize(self) -> None:
        if self._apart:
            parameters = self.state.model.parameters()
            ranks = self.group.gather([to_numpy(parameter) for parameter in parameters])
            for parameter, *values in zip(parameters, *ranks, strict=True):
                assign(parameter, np.mean(values, 0))
            self._apart = False
        super().synchronize()


def _on_host(leaf: Any) -> Any:
    return to_numpy(leaf) if isinstance(leaf, paddle.Tensor) else leaf
