"""The lines that say what a call of `fit` is about to do."""

from paddle.optimizer import Optimizer

from fleettrain.compat.optimizers.state import parameters_of, scheduler_of
from fleettrain.cpu import tuning
from fleettrain.trainer.run import Run


def summary(run: Run) -> list[str]:
    state, settings = run.state, run.state.settings
    optimizers = (", then " if run.objective.turns else " and ").join(map(_words, state.optimizers))
    device = f"cpu ({tuning.tune()})" if state.device == "cpu" else state.device
    rows = f"{settings['global_batch_size']} rows"
    rows += f" x {count} batches" if (count := run.context.accumulate) > 1 else ""
    metrics = ", ".join(run.tracker.names[1:]) or "none"
    return [
        f"{run.engine.describe()}, rank {state.rank} of {state.world_size}, on {device}",
        f"{settings['model']}, loss {run.objective.describe_loss()}, metrics {metrics}, "
        f"{optimizers}, {rows} a step",
        *_left_as_they_are(run),
    ]


def _words(optimizer: Optimizer) -> str:
    scheduler = scheduler_of(optimizer)
    rate = type(scheduler).__name__ if scheduler else f"learning rate {optimizer.get_lr():g}"
    return f"{type(optimizer).__name__} with {rate}"


def _left_as_they_are(run: Run) -> list[str]:
    model, lines = run.state.model, []
    layers = model.named_sublayers(include_self=True)
    if kept := [name or type(model).__name__ for name, layer in layers if not layer.training]:
        lines.append(f"{len(kept)} layers stay in eval mode, starting with {kept[0]!r}")
    held = {id(p) for optimizer in run.state.optimizers for p in parameters_of(optimizer)}
    named = model.named_parameters()
    if left := [name for name, p in named if not p.stop_gradient and id(p) not in held]:
        lines.append(f"{len(left)} parameters are not in the optimizer, starting with {left[0]!r}")
    return lines
