"""When the learning-rate scheduler steps."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeGuard

from paddle.optimizer import lr

from fleettrain.callbacks.monitor import check_monitor, monitored, validation_loss
from fleettrain.compat.optimizers.rate import rate_at
from fleettrain.compat.optimizers.state import scheduler_of
from fleettrain.core.state import State
from fleettrain.errors import ConfigError

_MOST_EPOCHS = 1000  # a schedule that is longer than this counts steps
_FEWEST_STEPS = 4  # what an epoch of unknown length is taken to have, until it shows more
_SPENT = 1e-3  # of its peak: a rate that has stopped training


class LearningRate:
    """Once per update, or once per epoch if asked. `ReduceOnPlateau` steps with the results."""

    def __init__(
        self, state: State, interval: str | None, monitor: str | None, epochs: int | None
    ) -> None:
        self._state, names = state, state.metric_names
        self._interval, self._epochs = interval or "step", epochs or 0
        self._monitor = monitor or "loss"
        self._watched: list[lr.LRScheduler] = []  # in doubt until the epoch shows its length
        if monitor:
            check_monitor(monitor, state, "lr_monitor")
        for scheduler in self._schedulers():
            if isinstance(scheduler, lr.ReduceOnPlateau) and not monitor:
                self._monitor = validation_loss(names, "Trainer(lr_monitor=)") or "loss"
                if scheduler.mode == "max":
                    raise ConfigError(
                        "ReduceOnPlateau has mode='max', so it cannot be meant for the loss. Name "
                        f"its metric with Trainer(lr_monitor=), from: {', '.join(names)}."
                    )
            # A schedule that has begun was settled by an earlier call of `fit`.
            if interval is None and epochs and _counts(scheduler) and scheduler.last_epoch <= 0:
                if state.steps_per_epoch is None:
                    self._watched.append(scheduler)
                if state.steps_per_epoch != 1:
                    _check_counts_steps(scheduler, epochs, state.steps_per_epoch or _FEWEST_STEPS)

    def _schedulers(self, skipped: Collection[int] = ()) -> list[lr.LRScheduler]:
        """Each one once, though optimizers may share it."""
        found = []
        for index, optimizer in enumerate(self._state.optimizers):
            scheduler = scheduler_of(optimizer)
            if scheduler and index not in skipped and scheduler not in found:
                found.append(scheduler)
        return found

    def after_update(self, epoch_step: int, skipped: Collection[int]) -> None:
        """`skipped` are the places of the optimizers that sat this step out."""
        for scheduler in self._schedulers(skipped) if self._interval == "step" else ():
            if _counts(scheduler):
                scheduler.step()
        if self._watched and epoch_step > _FEWEST_STEPS and epoch_step.bit_count() == 1:
            for scheduler in self._watched:
                _check_counts_steps(scheduler, self._epochs, epoch_step)

    def after_results(self, results: Mapping[str, float]) -> None:
        for scheduler in self._schedulers():
            if isinstance(scheduler, lr.ReduceOnPlateau):
                scheduler.step(monitored(self._monitor, results, "lr_monitor"))

    def after_epoch(self) -> None:
        for scheduler in self._schedulers() if self._interval == "epoch" else ():
            if _counts(scheduler):
                scheduler.step()


def _counts(scheduler: lr.LRScheduler | None) -> TypeGuard[lr.LRScheduler]:
    return scheduler is not None and not isinstance(scheduler, lr.ReduceOnPlateau)


def _check_counts_steps(scheduler: lr.LRScheduler, epochs: int, steps_per_epoch: int) -> None:
    """Refuse to step a schedule after each update if it is evidently written for epochs."""
    total = epochs * steps_per_epoch
    if (length := _length(scheduler)) is not None:
        within_an_epoch = length < min(steps_per_epoch, _MOST_EPOCHS) and 4 * length <= total
        evidence = f"ends after {length} steps" if length <= epochs or within_an_epoch else None
    else:
        spent = _is_spent(scheduler, total // 2) and not _is_spent(scheduler, epochs // 2)
        evidence = f"is down to almost nothing after {total // 2} steps" if spent else None
    if evidence:
        raise ConfigError(
            f"{type(scheduler).__name__} looks written for epochs: it {evidence}, and this run has "
            f"{epochs} epochs of at least {steps_per_epoch} steps. Pass lr_interval='epoch' to the "
            "Trainer to step it after each epoch, or lr_interval='step' for each update."
        )


def _length(scheduler: object) -> int | None:
    """The steps until a schedule has run its course, for the kinds that state it."""
    if isinstance(scheduler, lr.LinearWarmup):
        rest = _length(scheduler.learning_rate)
        return rest and scheduler.warmup_steps + rest
    if isinstance(scheduler, lr.LinearLR) and scheduler.start_factor < scheduler.end_factor:
        return None  # a warm-up is short whatever it counts
    if not isinstance(scheduler, lr.LRScheduler) or getattr(scheduler, "cycle", False):
        return None
    for name in ("T_max", "T_0", "total_steps", "milestones", "boundaries"):
        if stated := getattr(scheduler, name, None):
            return stated[-1] if isinstance(stated, Sequence) else stated
    return scheduler.decay_steps if isinstance(scheduler, lr.PolynomialDecay) else None


def _is_spent(scheduler: lr.LRScheduler, position: int) -> bool:
    with suppress(Exception):  # a schedule of the script's own may not be able to jump
        peak = max(rate_at(scheduler, position >> shift) for shift in range(32))
        return (
            max(rate_at(scheduler, position + more) for more in (0, position // 3)) < _SPENT * peak
        )
    return False
