"""Watching one of a run's metrics."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence

from fleettrain.core.state import State
from fleettrain.errors import ConfigError, suggest

_LOWER = re.compile(r"loss|error|perplexity|(^|_)(r?mse|mae|mape|ppl)($|_)")
_HIGHER = re.compile(r"auc|precision|recall|(^|_)(acc|accuracy|top\d+|f1|m?iou|map|bleu)($|_)")
_WAYS = {"min": _LOWER, "max": _HIGHER}


def check_monitor(name: str, state: State, option: str = "monitor") -> None:
    """Refuse a name that cannot be a scalar which a step or a hook has yet to log."""
    names = state.metric_names
    if name in names:
        return
    if name.startswith("val_") and not any(known.startswith("val_") for known in names):
        raise ConfigError(f"unknown {option} {name!r}. Pass val_data to fit.")
    has_steps = any(hasattr(state.model, f"{kind}_step") for kind in ("training", "validation"))
    # "val_aux_loss" may be a scalar of its own, and "val_acc" is hardly one beside "val_accuracy".
    others = [known for known in names if not name.endswith(f"_{known.removeprefix('val_')}")]
    likeness = 0.9 if has_steps or name.endswith("_loss") else 0.7  # a part of the loss
    if name == "val_loss" or difflib.get_close_matches(name, others, 1, likeness):
        raise ConfigError(f"unknown {option} {name!r}. {suggest(name, names)}")


def monitored(name: str, results: Mapping[str, float], option: str = "monitor") -> float:
    if name not in results:
        raise ConfigError(f"unknown {option} {name!r}. {suggest(name, results)}")
    if math.prod(getattr(results[name], "shape", ())) > 1:
        raise ConfigError(f"{name} is no single number. Give {option} another result")
    return float(results[name])


def watched_value(name: str, state: State) -> float | None:
    """In `on_results`. None within an epoch, for a metric that hooks add only at its end."""
    may_come = name in state.metric_names or any(map(_may_log_late, state.callbacks))
    within_an_epoch = state.epoch_step != state.steps_per_epoch and may_come
    return None if name not in state.metrics and within_an_epoch else monitored(name, state.metrics)


def _may_log_late(callback: object) -> bool:
    hook = getattr(callback, "on_epoch_end", None)
    return not getattr(hook, "__module__", "").startswith("fleettrain.")


def validation_loss(names: Sequence[str], option: str) -> str | None:
    """The name of the run's one validation loss, if it validates."""
    if "val_loss" in names:
        return "val_loss"
    losses = [name for name in names if re.fullmatch(r"val_.+(?<!_log)_loss", name)]
    if len(losses) > 1:
        raise ConfigError(f"pass {option} to say which of {', '.join(losses)} counts")
    return next(iter(losses), None)


def direction(monitor: str, mode: str | None, state: State) -> str:
    """Check `monitor`, and return whether "min" or "max" is better."""
    check_monitor(monitor, state)
    if mode is None:
        # The metric comes last, after the name of its validation set or task.
        ends = [(m.end(), way) for way, p in _WAYS.items() for m in p.finditer(monitor)]
        mode = max(ends)[1] if ends else None
        if monitor.endswith("dice") and monitor in state.metric_names:  # a scalar may be the loss
            mode = "max"
    if mode not in ("min", "max"):
        raise ConfigError(f"pass mode='min' or mode='max' to say which {monitor} is better")
    return mode
