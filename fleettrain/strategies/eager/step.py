"""The one dynamic-graph step."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle

from fleettrain.compat.amp import overflows
from fleettrain.compat.buffers import values_of
from fleettrain.compat.optimizers.state import joined_state, split_state
from fleettrain.compat.reading import numbers
from fleettrain.core.gathering import MicroBatch
from fleettrain.data.plan import Batch
from fleettrain.strategies.eager.exchange import Exchange
from fleettrain.strategies.eager.tables import Placement
from fleettrain.strategies.eager.turns import take_turns
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.eager.weighting import Factor, scaled, weight_of
from fleettrain.strategies.engine import Agreement, Context, Engine, Record, StepLoss, Totals
from fleettrain.utils.signals import uninterrupted

#: Makes the update of one optimizer, given the model's dense parameters.
MakeUpdate = Callable[[Context, paddle.optimizer.Optimizer, list[paddle.Tensor]], Update]


class EagerEngine(Engine):
    """Differentiates the micro-batches, exchanges, and updates the tables and the dense weights.

    Args:
        exchange: how the workers share gradients or weights.
        make_update: how an optimizer is applied.
        placement: where any sparse tables are.
        notes: the options in effect, for the summary.
        check: refuses, before each `fit`, a model or an optimizer that these parts cannot train.
    """

    def __init__(
        self,
        context: Context,
        exchange: Exchange,
        make_update: MakeUpdate,
        placement: Placement,
        notes: Sequence[str],
        check: Callable[[], None],
    ) -> None:
        super().__init__(context)
        self.exchange, self.placement, self.apart = exchange, placement, exchange.apart
        self.updates: Sequence[Update] = ()  # one for each optimizer of the latest `fit`
        self._turn_weights: dict[int, float] = {}  # each turn has its own `_weight_per_row`
        self._finite: bool | None = None  # the dense gradients, if that was read with the loss
        self._make_update, self._notes, self._check = make_update, notes, check

    def describe(self) -> str:
        return ", ".join([self.placement.describe() or self.exchange.describe(), *self._notes])

    def start(self) -> None:
        if self.context.role.servers:  # the workers may know no other place to meet
            self.placement.connect()
        super().start()
        self.placement.refresh()

    @contextmanager
    def training(self) -> Iterator[None]:
        self._check()
        self.placement.refresh()
        tables, optimizers = self.placement.tables, self.state.optimizers
        self._with_handles = dense = self.context.objective.parameters()
        self._parameters = dense = tables.dense(dense) if tables else dense
        started = {update.optimizer: update.started for update in self.updates}
        with ExitStack() as stack:
            self._clear_gradients()
            stack.callback(self._clear_gradients)
            if tables:
                joint = self.placement.connection is not None and self.exchange.in_lockstep
                stack.enter_context(tables.training(optimizers, joint))
            self.updates = [self._make_update(self.context, each, dense) for each in optimizers]
            for update in self.updates:
                update.started = started.get(update.optimizer, set())
                stack.enter_context(update.training())
            stack.enter_context(self.exchange.training(dense, self.updates))
            # Each worker has only its part of a table's gradients, and a hook may change its own.
            group, shared = self.state.group, self.exchange.adds_gradients and not tables
            self._finite_alike = group.size == 1 or (
                shared and not group.count(not self.context.hooks.keep_finite)[0]
            )
            yield

    def evaluating(self) -> AbstractContextManager[None]:
        self.exchange.begin_evaluation()
        return super().evaluating()

    @property
    def in_lockstep(self) -> bool:
        return self.exchange.in_lockstep

    def prefetch(self, batch: Any) -> None:
        if self.placement.tables:
            self.placement.tables.prefetch(batch)

    def agree(self, has_data: bool, rows: int, requests: set[str]) -> Agreement:
        return self.exchange.agree(has_data, rows, requests)

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        if self.state.group.size == 1 or not self.in_lockstep:
            return self._in_turns(batches, rows, record)
        # NCCL's calls return at once. It is the next read from the device that a lost rank blocks.
        with self.state.group.watched():
            return self._in_turns(batches, rows, record)

    def _in_turns(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        rows, turns = self.exchange.begin_step(batches, rows), self.context.objective.turns
        if turns is None:
            return self.exchange.end_step(self._with_tables(batches, rows, record))

        def take(turn: int, record: Record) -> StepLoss:
            self._weight_per_row = self._turn_weights.get(turn, 1.0)
            loss = self._with_tables(batches, rows, record)
            self._turn_weights[turn] = self._weight_per_row
            return loss

        value, self.skipped_turns = take_turns(self.state, turns, self._with_handles, take, record)
        return self.exchange.end_step(StepLoss(value, self.state.rows))

    def _moving(self) -> Sequence[Update]:
        turn = self.state.optimizer_index
        return self.updates if turn is None else self.updates[turn : turn + 1]

    def _with_tables(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        if (tables := self.placement.tables) is None:
            return self._step(batches, rows, record)
        with uninterrupted():
            tables.begin_step()
            loss = self._step(batches, rows, record)
            if self.state.skipped:
                tables.discard()
            if self.placement.connection:
                self.placement.connection.flush()
        return loss

    def _step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        state, hooks = self.state, self.context.hooks
        loss = self._differentiate(batches, rows, record)
        state.loss = loss.value
        if hooks.has("on_gradients"):
            with paddle.no_grad():  # or Paddle refuses to change a gradient in place
                hooks.call("on_gradients")
        if loss.weight == 0:
            state.skip_update()
        if not state.skipped:
            self.check_finite(loss.value, self.gradients_are_finite())
            with hooks.around("around_update"):
                if self.placement.tables:  # first, as it may clip the dense gradients too
                    self.placement.tables.update(1 / self.exchange.scale)
                for update in self._moving() if self.exchange.begin_update() else ():
                    update.apply(lambda: self._search(batches, rows))
        self._clear_gradients()
        return loss

    def _differentiate(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        """Leave the gradients of the loss over all `rows` on the parameters."""
        state, hooks, exchange = self.state, self.context.hooks, self.exchange
        objective, turn = self.context.objective, state.optimizer_index
        function = objective.loss_of(turn)
        alone = len(batches) == 1 and not exchange.adds_gradients
        expected, results = rows * self._weight_per_row, []
        with exchange.differentiating():
            for batch in batches:
                self.prefetch(batch.data)
                with MicroBatch(state.group, batch.rows, self.apart):
                    with hooks.around("around_forward"):
                        output = objective(batch.data, turn)
                    weight = weight_of(output, batch.rows, function, alone)
                    if isinstance(weight, float) and weight == 0:
                        continue
                    if summed := function.summed:
                        scale = exchange.scale * exchange.sum_scale
                    else:
                        scale = 1 if alone else weight / expected * exchange.scale
                    state.backward_loss = scaled(output.loss, scale)
                    hooks.call("on_backward_start")
                    exchange.backward(state.backward_loss)
                    state.backward_loss = None
                record(output, batch)
                results.append((output.loss, weight, batch.rows, summed))
            if self.placement.tables:
                self.placement.tables.check_gradients()
            totals = exchange.reduce(self._read(results))
            if not totals.weight:
                self._clear_gradients()  # of a mean over nothing, which may be NaN
            elif not (alone or totals.summed or math.isclose(totals.weight, expected)):
                with paddle.no_grad():
                    for found in self.gradients():
                        values_of(found).scale_(expected / totals.weight)
        return self._step_loss(exchange.report(totals))

    def _read(self, results: list[tuple[paddle.Tensor, Factor, int, bool]]) -> Totals:
        """The step's one wait for a device, as the update must not run on a NaN."""
        wanted = [value for result in results for value in result[:2]]
        final = self.context.hooks.keep_finite and self.exchange.gradients_are_complete
        if early := final and self.state.device != "cpu":
            wanted += overflows(self._dense_gradients())
        values, totals = iter(numbers(wanted)), Totals()
        for _, _, rows, summed in results:
            totals = totals.plus(next(values), next(values), rows, summed)
        self._finite = not any(values) if early else None
        return totals

    def _search(self, batches: list[Batch], rows: int) -> paddle.Tensor:
        """The closure that L-BFGS calls at each point that it tries."""
        self._clear_gradients()
        return paddle.to_tensor(self._differentiate(batches, rows, lambda *_: None).value)

    def on_any_rank(self, flag: bool) -> bool:
        return super().on_any_rank(flag) if self.exchange.in_lockstep else flag

    def gradients(self) -> list[paddle.Tensor]:
        tables = self.placement.tables
        return self._dense_gradients() + (tables.norms(1 / self.exchange.scale) if tables else [])

    def _dense_gradients(self) -> list[paddle.Tensor]:
        return [found for update in self._moving() for found in update.gradients()]

    def gradients_are_finite(self) -> bool:
        tables = self.placement.tables
        if (finite := self._finite) is None:
            finite = all(update.gradients_are_finite() for update in self._moving())
        finite = finite and (not tables or tables.gradients_are_finite())
        return finite if self._finite_alike else not self.on_any_rank(not finite)

    def _clear_gradients(self) -> None:
        self._finite = None
        for parameter in self._parameters:
            parameter.clear_gradient(False)

    def synchronize(self) -> None:
        self.placement.refresh()
        self.exchange.synchronize()
        if self.placement.tables:
            self.placement.tables.sync_weights()
        super().synchronize()

    def _optimizer_state(self) -> dict[str, Any]:
        saved = self.exchange.saved(joined_state([each.state_dict() for each in self.updates]))
        return {**saved, "turn_weights": dict(self._turn_weights)} if self._turn_weights else saved

    def _load_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        self._turn_weights = dict(state_dict.get("turn_weights", {}))
        states = split_state(self.exchange.restored(state_dict), self.state.optimizers)
        for update, own in zip(self.updates, states, strict=True):
            update.load_state_dict(own)

    def parts(self, with_optimizer: bool) -> Iterator[Any]:
        return self.placement.parts(with_optimizer)

    def load_parts(self, parts: Iterable[Any]) -> None:
        self.placement.load_parts(parts)
        self.exchange.parts_loaded()
