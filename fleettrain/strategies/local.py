"""A dynamic-graph step in one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.compat.tensors import all_finite
from fleettrain.data.plan import Batch
from fleettrain.errors import ConfigError
from fleettrain.strategies.engine import Record, StepLoss, Strategy
from fleettrain.strategies.update import Updater


class Local(Strategy):
    """The step that the distributed dynamic-graph strategies extend."""

    updater: Updater

    def for_job(self, alone: bool, tables: bool) -> Strategy:
        if tables:
            raise ConfigError(
                f"{type(self).__name__} cannot train sparse tables or use servers. "
                "Leave out strategy=, or use ParameterServer."
            )
        return self

    @contextmanager
    def training(self) -> Iterator[None]:
        previous = getattr(self, "updater", None)
        self.updater = Updater(self.state.optimizer)
        if previous and previous.optimizer is self.state.optimizer:
            self.updater.started = previous.started
        self.parameters = self.dense_parameters()
        self.clear_gradients()
        try:
            yield
        finally:
            self.clear_gradients()

    def dense_parameters(self) -> list[paddle.Tensor]:
        return self.state.objective.parameters()

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        state = self.state
        loss = self.differentiate(batches, rows, record)
        state.loss = loss.mean
        if state.hooks.has("on_gradients"):
            with paddle.no_grad():  # or Paddle refuses to change a gradient in place
                state.hooks.call("on_gradients")
        if loss.weight == 0:
            state.skip_update()
        if not state.skipped:
            self.check_finite(loss.mean, self.gradients_are_finite())
            with state.hooks.around("around_update"):
                if isinstance(state.optimizer, paddle.optimizer.LBFGS):
                    state.optimizer.step(lambda: self._search(batches, rows))
                else:
                    self.update()
        self.clear_gradients()
        return loss

    def differentiate(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        """Leave the gradients of the mean loss over all workers' batches on the parameters."""
        state, hooks = self.state, self.state.hooks
        alone = self.group.size == 1 and len(batches) == 1
        # Passes that state their own weight do so too late to divide by the total, so the
        # gradients are first scaled as if the total were `rows`, and corrected afterwards.
        expected, losses = float(rows), []
        for batch in batches:
            with hooks.around("around_forward"):
                outcome = state.objective(batch.data)
            weight = batch.rows if outcome.weight is None else float(outcome.weight)
            if weight == 0:
                continue
            expected = weight if alone else expected
            scale = self.loss_scale(weight / expected)
            state.backward_loss = outcome.loss if scale == 1 else outcome.loss * scale
            hooks.call("on_backward_start")
            self.backward(state.backward_loss)
            state.backward_loss = None
            record(outcome, batch.rows)
            losses.append((outcome.loss, weight))
        # The step waits for the device only here, as the update must not run on a bad loss.
        total, weight = self.reduce(
            sum(loss.item() * weight for loss, weight in losses), sum(w for _, w in losses)
        )
        if weight not in (expected, 0):
            with paddle.no_grad():
                for found in self.gradients():
                    found.scale_(expected / weight)
        return StepLoss(total / weight if weight else 0.0, weight)

    def loss_scale(self, share: float) -> float:
        """The factor for the loss of a pass that is `share` of the whole step."""
        return share

    def backward(self, loss: paddle.Tensor) -> None:
        with self.state.hooks.around("around_backward"):
            loss.backward()

    def reduce(self, loss_sum: float, weight: float) -> tuple[float, float]:
        """Complete the gradients, and return these two numbers summed over the workers."""
        return loss_sum, weight

    def gradients(self) -> list[paddle.Tensor]:
        return self.updater.gradients()

    def gradients_are_finite(self) -> bool:
        return all_finite(self.updater.gradients())

    def update(self) -> None:
        self.updater.update()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.clear_gradient(False)

    def _search(self, batches: list[Batch], rows: int) -> paddle.Tensor:
        """The closure that L-BFGS calls at each point that it tries."""
        self.clear_gradients()
        return paddle.to_tensor(self.differentiate(batches, rows, lambda *_: None).mean)

    def state_dict(self) -> dict[str, Any]:
        parameters = self.state.model.named_parameters()
        started = [path for path, p in parameters if p.name in self.updater.started]
        return {**super().state_dict(), "started": started}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        paths = set(state_dict.get("started", ()))
        parameters = self.state.model.named_parameters()
        self.updater.started = {p.name for path, p in parameters if path in paths}
