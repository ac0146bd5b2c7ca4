"""A step as runs of an Executor."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle

from fleettrain.compat.reading import number
from fleettrain.compat.tensors import all_finite, assign, to_numpy
from fleettrain.core.loss import StepOutput
from fleettrain.data.plan import Batch
from fleettrain.errors import ConfigError
from fleettrain.strategies.engine import Context, Engine, Record, StepLoss, Totals
from fleettrain.strategies.static import options
from fleettrain.strategies.static.compat import meta_optimizers
from fleettrain.strategies.static.compat.programs import Memory
from fleettrain.strategies.static.compat.strategy import options_set
from fleettrain.strategies.static.graph import Graph
from fleettrain.strategies.static.trace import Traces, statistics_kept, without_unused
from fleettrain.utils import tree


class _Result(NamedTuple):
    batch: Batch
    output: StepOutput
    weight: float


class StaticEngine(Engine):
    """Runs the model as a static graph, with the options of a `fleet.DistributedStrategy`."""

    def __init__(self, context: Context, fleet_strategy: Any) -> None:
        super().__init__(context)
        self.fleet_strategy = fleet_strategy
        self._strategy: Any = None  # what fleet gets, during `fit`
        self._apart = False  # local SGD has let the ranks' weights drift

    def describe(self) -> str:
        asked = sorted(options_set(self.fleet_strategy) - options.SERVER_OPTIONS)
        return ", ".join(["static graph", *asked])

    def start(self) -> None:
        context, given = self.context, self.fleet_strategy
        self._adds_up = False
        if given and given.gradient_merge:
            steps = given.gradient_merge_configs["k_steps"]
            if steps < 1 or context.accumulate not in (1, steps):
                raise ConfigError(
                    f"gradient_merge has k_steps={steps} and the Trainer accumulate="
                    f"{context.accumulate}. They mean the same, so give one count of 1 or more."
                )
            context.accumulate, self._adds_up = steps, not given.gradient_merge_configs["avg"]
        super().start()
        self.group = self.state.group

    @contextmanager
    def training(self) -> Iterator[None]:
        context = self.context
        options.check_optimizers(context)
        options.check_run(self.state)
        self._strategy = strategy = options.resolve(self.fleet_strategy, context)
        self._local_sgd = bool(strategy and strategy.localsgd)
        self._scalers = [wish for wish in options.stand_ins(self.state) if wish.amp]
        self._memory = memory = Memory()
        self._graphs = Traces(context, lambda data: Graph(context, strategy, memory, data))
        try:
            yield
        finally:
            del self._memory, self._graphs
            self._apart = False

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        state, memory, loss = self.state, self._memory, self.context.objective.loss
        expected = rows * self._weight_per_row
        batches = without_unused(batches, self.context.objective)
        memory.lend()
        while True:
            graph, results = self._differentiate(batches, rows)
            counted = [each for each in results if each.weight]
            totals = Totals()
            for batch, output, weight in counted:
                totals = totals.plus(number(output.loss), weight, batch.rows, loss.summed)
            with self.context.hooks.around("around_communication"):
                *sums, weightless = self.group.sum([*totals, len(results) - len(counted)])
            totals = Totals(*sums)
            if not weightless:
                break
            # A mean over nothing may have put NaN into the gradients, so start again without it.
            batches = [each.batch for each in counted]
            for name in graph.gradients:
                memory.get(name).zero_()
            if not totals.weight:
                break
        for each in counted:
            record(each.output, each.batch)
        state.loss, weight = self._step_loss(totals)
        if weight:
            names = () if self._scalers else graph.gradients  # fleet's AMP skips its own overflows
            self.check_finite(state.loss, all_finite([memory.get(name) for name in names]))
            self._update(graph, 1 if loss.summed else expected / weight)
        else:
            state.skip_update()
        memory.take_back()
        return StepLoss(state.loss, weight)

    def _differentiate(self, batches: list[Batch], rows: int) -> tuple[Graph, list[_Result]]:
        """Leave the gradients of the weighted losses in the graph's memory."""
        state, results = self.state, []
        # The exchange divides by the world size.
        share = self.group.size / (state.settings["global_batch_size"] if self._adds_up else rows)
        share /= self._weight_per_row
        with self.group.watched():
            borrowed = self._borrow(batches)
            first = self._graphs.get(batches[0].data if batches else borrowed)
            # This is also the barrier that gloo needs, as tracing may take longer than it waits.
            mark = zlib.crc32(" ".join(first.gradients).encode())
            with self.context.hooks.around("around_communication"):
                alike = self.group.count(mark)[0] == mark * self.group.size
            graphs = [first, *(self._graphs.get(batch.data) for batch in batches[1:])]
            if not alike or any(graph.gradients != first.gradients for graph in graphs):
                raise ConfigError(
                    "under Static, all batches of a step must train the same parameters, but the "
                    "model takes other branches for some. Use the default strategy."
                )
            with self.context.hooks.around("around_backward"):
                for graph, batch in zip(graphs, batches, strict=False):
                    factor = share * (1 if graph.states_weight else batch.rows)
                    summed = self.context.objective.loss.summed
                    output = graph.run(batch.data, self.group.size if summed else factor)
                    weight = batch.rows if output.weight is None else float(output.weight)
                    results.append(_Result(batch, output, weight))
                if not batches:
                    with statistics_kept(state.model):
                        first.run(borrowed, 0.0)
        return first, results

    def _borrow(self, batches: list[Batch]) -> Any:
        """Another rank's batch, on which a rank without rows runs the graph with a factor of 0."""
        group = self.group
        with self.context.hooks.around("around_communication"):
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
        with self.context.hooks.around("around_update"), self.group.watched():
            if not math.isclose(
                correction, 1
            ):  # the sum of the stated weights was not known in time
                for name in graph.gradients:
                    memory.get(name).scale_(correction)
            memory.set_rate(state.optimizer.get_lr(), graph.dtype)
            if self._strategy:
                meta_optimizers.set_counters(memory, self._strategy, state.step + 1)
            graph.update()
            for wish in self._scalers:
                if wish.keep_loss_scale:
                    wish.keep_loss_scale(number(memory.get(meta_optimizers.LOSS_SCALE)))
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
