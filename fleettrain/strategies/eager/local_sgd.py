"""Local SGD: ranks train alone, and average their weights now and then."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.optimizers.sharding import drop_state
from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.data.plan import Batch
from fleettrain.strategies.eager.exchange import Exchange
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.engine import Context, StepLoss, Totals

Weights = dict[str, np.ndarray]


class LocalSGD(Exchange):
    """Averages the ranks' weights every `steps` steps.

    A rank counts in the average by the rows that it has seen since the last one. A checkpoint holds
    the average, but the ranks then go on from their own weights, so that the result does not depend
    on when checkpoints are written. Losses are still summed at each step, to stop together.
    """

    apart = "in training under local SGD, whose ranks have different weights"
    first_sum = len(Totals())

    def __init__(self, context: Context, steps: int) -> None:
        super().__init__(context)
        self.steps = steps
        self._forget()

    def _forget(self) -> None:
        self._moved: set[str] = set()  # the paths of what has been trained since the last average
        self._seen = 0.0  # this rank's rows since then
        #: While the model holds an average that may be for a checkpoint: own weights, and that.
        self._aside: tuple[Weights, Weights] | None = None

    def describe(self) -> str:
        return f"local SGD, averaged every {self.steps} step{'s' * (self.steps > 1)}"

    @contextmanager
    def training(
        self, parameters: list[paddle.Tensor], updates: Sequence[Update]
    ) -> Iterator[None]:
        state = self.state
        self._named = dict(state.model.named_parameters())
        try:
            yield
        finally:
            self._forget()
        # Ranks with different optimizer state would drift apart under any other strategy.
        for update in updates:
            shared = state.group.broadcast(update.state_dict() if state.is_main else None)
            if not state.is_main:
                drop_state(update.optimizer, {p.name for p in parameters})
                update.load_state_dict(shared)

    def begin_step(self, batches: list[Batch], rows: int) -> int:
        if self._aside:
            (own, average), self._aside = self._aside, None
            for path, now in self._weights().items():  # a callback may have changed them since
                assign(self._named[path], own[path] + (now - average[path]))
        own_rows = sum(batch.rows for batch in batches)
        self.sum_scale = rows / max(own_rows, 1)  # the average then gives the sum over all ranks
        return own_rows

    def report(self, totals: Totals) -> Totals:
        self._weight = totals.weight
        with self.context.hooks.around("around_communication"):
            return Totals(*self.state.group.expected_sum(totals))

    def begin_update(self) -> bool:
        self._moved.update(path for path, p in self._named.items() if not p.stop_gradient)
        self._seen += self._weight
        return self._weight > 0

    def end_step(self, loss: StepLoss) -> StepLoss:
        if (self.state.step + 1) % self.steps == 0:
            self._average()
            self._forget()
        return loss

    def synchronize(self) -> None:
        if self._moved and not self._aside:
            own = self._weights()
            self._average()
            self._aside = own, self._weights()

    def begin_evaluation(self) -> None:
        self._forget()  # the ranks go on from the average that is evaluated

    def _weights(self) -> Weights:
        return {path: to_numpy(self._named[path]) for path in self._moved}

    def _average(self) -> None:
        by_type = defaultdict(list)
        for parameter in (self._named[path] for path in sorted(self._moved)):
            # Sums overflow in 16 bits.
            kind = "float64" if parameter.dtype == paddle.float64 else "float32"
            by_type[kind].append(parameter)
        with self.context.hooks.around("around_communication"), paddle.no_grad():
            (total,) = self.state.group.sum([self._seen])
            for kind, parameters in by_type.items():
                flat = paddle.concat([p.astype(kind).reshape([-1]) for p in parameters])
                with self.state.group.watched():
                    paddle.distributed.all_reduce(flat.scale_(self._seen / total))
                parts = flat.split([int(np.prod(p.shape)) for p in parameters])
                for parameter, part in zip(parameters, parts, strict=True):
                    parameter.copy_(part.reshape(parameter.shape).astype(parameter.dtype), False)

    def saved(self, optimizer: dict[str, Any]) -> dict[str, Any]:
        own = {
            "optimizer": optimizer,
            "weights": self._aside[0] if self._aside else {},
            "seen": self._seen,
        }
        shares = (self.state.group.broadcast(own, rank) for rank in range(self.state.group.size))
        ranks = [share for share in shares if self.state.is_main]
        # The main rank's state goes where every other strategy looks for it.
        return {**ranks[0].pop("optimizer"), "ranks": ranks} if ranks else {}

    def restored(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        ranks = state_dict.get("ranks", [{}])
        own = ranks[self.state.group.rank % len(ranks)]
        self._forget()
        if len(ranks) == self.state.group.size and own["weights"]:
            self._moved, self._seen = set(own["weights"]), own["seen"]
            self._aside = own["weights"], self._weights()
        return own.get("optimizer", state_dict)
