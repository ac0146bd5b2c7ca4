"""What the Trainer chooses when the script does not, and the summary that says so."""

from typing import Any

import paddle

from fleettrain.compat.optimizer import parameters_of, scheduler_of
from fleettrain.core.objective import Objective
from fleettrain.core.recipe import Schedule
from fleettrain.cpu import tuning
from fleettrain.errors import ConfigError
from fleettrain.trainer.run import Run


def default_metrics(objective: Objective) -> Any:
    own = getattr(objective.model, "metrics", None)
    return own if own is not None else ["accuracy"] if objective.loss.is_default else []


def default_optimizer(model: paddle.nn.Layer, schedule: Schedule) -> paddle.optimizer.Optimizer:
    if hasattr(model, "make_optimizer"):
        return model.make_optimizer(schedule)
    if not model.parameters():
        raise ConfigError("the model has no parameters to train")
    return paddle.optimizer.Adam(parameters=model.parameters())


def check_optimizer(optimizer: Any, model: paddle.nn.Layer) -> None:
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        raise ConfigError(f"optimizer= takes a Paddle optimizer, not {optimizer!r}")
    own = {id(parameter) for parameter in model.parameters()}
    foreign = [p for p in parameters_of(optimizer) if id(p) not in own]
    if foreign:
        raise ConfigError(
            f"the optimizer holds {len(foreign)} parameters that are not in this model, such as "
            f"{foreign[0].name}. Build it with parameters=model.parameters() of the model that you "
            "pass to the Trainer; a loss with parameters must be a sublayer of that model."
        )


def summary(run: Run, metrics: list[str]) -> list[str]:
    objective, settings = run.objective, run.state.settings
    loss = objective.loss.describe()
    scheduler = scheduler_of(run.state.optimizer)
    rate = type(scheduler).__name__ if scheduler else f"learning rate {settings['learning_rate']:g}"
    device = f"cpu ({tuning.tune()})" if run.state.device == "cpu" else run.state.device
    passes = f" x {run.context.accumulate} passes" if run.context.accumulate > 1 else ""
    return [
        f"{run.engine.describe()}, rank {run.state.rank} of {run.state.world_size}, on {device}",
        f"{settings['model']}, loss {loss}, metrics {', '.join(metrics) or 'none'}, "
        f"{settings['optimizer']} with {rate}, {settings['global_batch_size']} rows{passes} a step",
    ]
