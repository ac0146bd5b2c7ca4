"""When the learning-rate scheduler steps."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from paddle.optimizer import Optimizer, lr

from fleettrain.compat.optimizer import scheduler_of
from fleettrain.compat.rate import rate_at
from fleettrain.errors import ConfigError, suggest

_MOST_EPOCHS = 1000  # a schedule that is longer than this counts steps
_STREAM_STEPS = 400  # stands for the length of a run that has no known one
_SPENT = 1e-3  # of its peak: a rate that has stopped training


class LearningRate:
    """Once per update, or once per epoch if asked. `ReduceOnPlateau` always steps per epoch."""

    def __init__(
        self, optimizer: Optimizer, interval: str, monitor: str | None, names: Sequence[str]
    ) -> None:
        self._optimizer = optimizer
        self._interval = interval
        self._monitor = monitor or ("val_loss" if "val_loss" in names else "loss")
        if self._monitor not in names:
            raise ConfigError(f"unknown lr_monitor {monitor!r}. {suggest(self._monitor, names)}")
        scheduler = scheduler_of(optimizer)
        if isinstance(scheduler, lr.ReduceOnPlateau) and scheduler.mode == "max" and not monitor:
            raise ConfigError(
                "ReduceOnPlateau has mode='max', so it cannot be meant for the loss. Name its "
                f"metric with Trainer(lr_monitor=), from: {', '.join(names)}."
            )

    def after_update(self) -> None:
        scheduler = scheduler_of(self._optimizer)
        if scheduler and self._interval == "step" and not isinstance(scheduler, lr.ReduceOnPlateau):
            scheduler.step()

    def after_epoch(self, results: Mapping[str, float]) -> None:
        scheduler = scheduler_of(self._optimizer)
        if isinstance(scheduler, lr.ReduceOnPlateau):
            scheduler.step(results[self._monitor])
        elif scheduler and self._interval == "epoch":
            scheduler.step()


def check_counts_steps(optimizer: Optimizer, epochs: int, steps_per_epoch: int | None) -> None:
    """Refuse to step a schedule after each update if it is evidently written for epochs."""
    scheduler = scheduler_of(optimizer)
    if scheduler is None or isinstance(scheduler, lr.ReduceOnPlateau) or steps_per_epoch == 1:
        return
    if scheduler.last_epoch > 0:  # an earlier call of `fit` has settled it
        return
    total = epochs * steps_per_epoch if steps_per_epoch else _STREAM_STEPS
    if (length := _length(scheduler)) is not None:
        within_an_epoch = length < min(steps_per_epoch or 0, _MOST_EPOCHS) and 4 * length <= total
        evidence = f"ends after {length} steps" if length <= epochs or within_an_epoch else None
    else:
        spent = _is_spent(scheduler, total // 2) and not _is_spent(scheduler, epochs // 2)
        evidence = f"is down to almost nothing after {total // 2} steps" if spent else None
    if evidence:
        size = f" of {steps_per_epoch} steps" if steps_per_epoch else ""
        raise ConfigError(
            f"{type(scheduler).__name__} looks written for epochs: it {evidence}, and this run has "
            f"{epochs} epochs{size}. Pass lr_interval='epoch' to the Trainer to step it after each "
            "epoch, or lr_interval='step' to step it after each update."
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
