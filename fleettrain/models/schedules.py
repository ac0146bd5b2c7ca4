"""The learning-rate schedules of the built-in models."""

import math

import paddle

from fleettrain.core.recipe import Schedule

_WARM_UP_EPOCHS = 5
_STREAM_WARM_UP_STEPS = 500


class _WarmUp(paddle.optimizer.lr.LRScheduler):
    """A linear rise to `peak`, then a fall to zero if the run's `total` steps are known."""

    def __init__(self, peak: float, warm_up: int, total: int | None) -> None:
        self.warm_up, self.total = warm_up, total
        super().__init__(float(peak))

    def get_lr(self) -> float:
        step = self.last_epoch  # Paddle's name for the number of calls to step()
        if step < self.warm_up:
            return self.base_lr * (step + 1) / self.warm_up
        if self.total is None:
            return self.base_lr
        done = min(1, (step - self.warm_up) / max(1, self.total - self.warm_up))
        return self.base_lr * self._left(done)

    def _left(self, done: float) -> float:
        """The share of the peak after that share of the fall."""
        return 1 - done


class WarmUpLinear(_WarmUp):
    """A rise over a tenth of the run, then a straight fall."""

    def __init__(self, peak: float, schedule: Schedule) -> None:
        total = schedule.total_steps
        super().__init__(peak, _STREAM_WARM_UP_STEPS if total is None else total // 10, total)


class WarmUpCosine(_WarmUp):
    """A rise over five epochs or a fifth of the run, then half a cosine."""

    def __init__(self, peak: float, schedule: Schedule) -> None:
        total, epoch = schedule.total_steps, schedule.steps_per_epoch
        warm_up = _WARM_UP_EPOCHS * epoch if epoch else _STREAM_WARM_UP_STEPS
        super().__init__(peak, warm_up if total is None else min(warm_up, total // 5), total)

    def _left(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2
