"""An optimizer's settings and its learning rate, across a resume."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from fleettrain.compat.optimizers.state import RESTART_COUNTERS, innermost, scheduler_of

_NO_SETTINGS = {"keys", "verbose", "group_name", "auto_skip_clip", *RESTART_COUNTERS}
_PROBES = (0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000)


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """What the script chose for `optimizer`, as plain values. Progress does not change them."""
    inner = innermost(optimizer)
    groups = [group for group in inner._param_groups if isinstance(group, dict)]
    settings = {
        **(inner._default_dict or {}),
        "grad_clip": inner._grad_clip,
        "learning_rate": inner._learning_rate,
        "groups": [{k: v for k, v in group.items() if k != "params"} for group in groups],
    }
    if inner.regularization is not None:
        settings["weight_decay"] = inner.regularization
    return {
        name.replace("regularization_coeff", "weight_decay"): _plain(value)
        for name, value in settings.items()
    }


def _plain(value: Any, depth: int = 4) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if not depth:
        return None
    if isinstance(value, list | tuple | range):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(item, depth - 1) for name, item in value.items()}
    if hasattr(value, "__code__") or hasattr(value, "func"):  # such as the function of LambdaDecay
        return [_probe(value, position) for position in _PROBES]
    moving = value.state_dict() if isinstance(value, LRScheduler) else {}
    own = {
        name.lstrip("_"): _plain(item, depth - 1)
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in _NO_SETTINGS and name not in moving
        if name == "_coeff" or not name.startswith("_")
    }
    return {"type": type(value).__name__, **own}


def _probe(function: Any, position: int) -> str | None:
    with suppress(Exception):  # the script may never call it so
        return f"{float(function(position)):.12g}"
    return None


def restore_rate(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Go on with the rate in an `optimizer_state`, which the script has not changed since."""
    saved, scheduler = saved.get("inner", saved), scheduler_of(optimizer)
    if scheduler and "scheduler" in saved:
        scheduler.set_state_dict(saved["scheduler"])
        vars(scheduler).update(saved["restarts"])
    elif not scheduler and "scheduler" not in saved:
        innermost(optimizer).set_lr(saved["learning_rate"])


def advance(optimizer: Optimizer, saved: Mapping[str, Any], was: Any, position: int | None) -> None:
    """Bring a schedule that the script has changed to where the saved one, `was`, had got.

    `position` replaces the saved one's, if that counted something else.
    """
    scheduler, reached = scheduler_of(optimizer), saved.get("inner", saved).get("scheduler", {})
    if isinstance(scheduler, ReduceOnPlateau):
        if "num_bad_epochs" in reached and was["mode"] == scheduler.mode:
            rate = scheduler.base_lr * reached["last_lr"] / was["base_lr"]
            scheduler.set_state_dict({**reached, "last_lr": max(rate, scheduler.min_lr)})
    elif scheduler:
        # One step at a time, as some schedules work each rate out from the last.
        for _ in range(
            (reached["last_epoch"] if position is None else position) - scheduler.last_epoch
        ):
            scheduler.step()


def rate_at(scheduler: LRScheduler, position: int) -> float:
    """The rate after `position` steps of `scheduler`, which is left as it is."""
    probe = copy.copy(scheduler)
    vars(probe).update(
        {k: copy.copy(v) for k, v in vars(probe).items() if isinstance(v, LRScheduler)},
        verbose=False,
    )
    probe.step(position)
    return probe()
