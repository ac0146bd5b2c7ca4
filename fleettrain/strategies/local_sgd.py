"""Local SGD: ranks train alone, and average their weights now and then."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.sharding import drop_state
from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.data.plan import Batch
from fleettrain.errors import ConfigError
from fleettrain.strategies.engine import Record, StepLoss
from fleettrain.strategies.local import Local

Weights = dict[str, np.ndarray]


class LocalSGD(Local):
    """What `DataParallel(local_sgd_steps=)` runs as.

    A rank counts in the average by the rows that it has seen since the last one. A checkpoint holds
    the average, but the ranks then go on from their own weights, so that the result does not depend
    on when checkpoints are written. Losses are still summed at each step, to stop together.
    """

    def __init__(self, steps: int) -> None:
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
    def training(self) -> Iterator[None]:
        if isinstance(self.state.optimizer, paddle.optimizer.LBFGS):
            raise ConfigError("LBFGS needs the loss of all ranks, so leave out local_sgd_steps")
        self._named = dict(self.state.model.named_parameters())
        with super().training():
            try:
                yield
            finally:
                self._forget()
            # Ranks with different optimizer state would drift apart under any other strategy.
            shared = self.group.broadcast(super().state_dict() if self.state.is_main else None)
            if not self.state.is_main:
                drop_state(self.state.optimizer, {p.name for p in self.parameters})
                super().load_state_dict(shared)

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        if self._aside:
            (own, average), self._aside = self._aside, None
            for path, now in self._weights().items():  # a callback may have changed them since
                assign(self._named[path], own[path] + (now - average[path]))
        loss = super().step(batches, rows, record)
        if (self.state.step + 1) % self.steps == 0:
            self._average()
            self._forget()
        return loss

    def differentiate(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        mean, self._weight = super().differentiate(batches, sum(b.rows for b in batches), record)
        with self.state.hooks.around("around_communication"):
            total, weight = self.group.sum([mean * self._weight, self._weight])
        return StepLoss(total / weight if weight else 0.0, weight)

    def update(self) -> None:
        self._moved.update(path for path, p in self._named.items() if not p.stop_gradient)
        if self._weight:
            self._seen += self._weight
            super().update()

    def synchronize(self) -> None:
        if self._moved and not self._aside:
            own = self._weights()
            self._average()
            self._aside = own, self._weights()
        super().synchronize()

    def evaluating(self) -> AbstractContextManager[None]:
        self._forget()  # the ranks go on from the average that is evaluated
        return super().evaluating()

    def _weights(self) -> Weights:
        return {path: to_numpy(self._named[path]) for path in self._moved}

    def _average(self) -> None:
        by_type = defaultdict(list)
        for parameter in (self._named[path] for path in sorted(self._moved)):
            # Sums overflow in 16 bits.
            kind = "float64" if parameter.dtype == paddle.float64 else "float32"
            by_type[kind].append(parameter)
        with self.state.hooks.around("around_communication"), paddle.no_grad():
            (total,) = self.group.sum([self._seen])
            for kind, parameters in by_type.items():
                flat = paddle.concat([p.astype(kind).reshape([-1]) for p in parameters])
                with self.group.watched():
                    paddle.distributed.all_reduce(flat.scale_(self._seen / total))
                parts = flat.split([int(np.prod(p.shape)) for p in parameters])
                for parameter, part in zip(parameters, parts, strict=True):
                    parameter.copy_(part.reshape(parameter.shape).astype(parameter.dtype), False)

    def state_dict(self) -> dict[str, Any]:
        own = {
            "optimizer": super().state_dict(),
            "weights": self._aside[0] if self._aside else {},
            "seen": self._seen,
        }
        shares = (self.group.broadcast(own, rank) for rank in range(self.group.size))
        ranks = [share for share in shares if self.state.is_main]
        # The main rank's state goes where every other strategy looks for it.
        return {**ranks[0].pop("optimizer"), "ranks": ranks} if ranks else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ranks = state_dict.get("ranks", [{}])
        own = ranks[self.group.rank % len(ranks)]
        super().load_state_dict(own.get("optimizer", state_dict))
        self._forget()
        if len(ranks) == self.group.size and own["weights"]:
            self._moved, self._seen = set(own["weights"]), own["seen"]
            self._aside = own["weights"], self._weights()
