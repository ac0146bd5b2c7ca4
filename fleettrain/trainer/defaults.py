"""What the Trainer chooses when the script does not."""

from typing import Any

import paddle
from paddle.optimizer import Optimizer

from fleettrain.compat.optimizer import parameters_of, scheduler_of, take_parameters
from fleettrain.core.objective import Objective
from fleettrain.core.recipe import Schedule
from fleettrain.errors import ConfigError


def default_metrics(objective: Objective) -> Any:
    return ["accuracy"] if objective.validation_loss.is_default else []


class DefaultOptimizer:
    """The model's own optimizer, or Adam. It follows the model as layers come, go and thaw."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.optimizer: Optimizer = None
        self._offered: set[str] = set()  # what was trainable when the model last chose

    def begin_fit(self, schedule: Schedule) -> Optimizer:
        self._schedule = schedule
        # A default schedule spans one call of `fit`, so the next call needs a new one.
        if self.optimizer is None or scheduler_of(self.optimizer):
            self.optimizer = self._make()
        self.take_up()
        return self.optimizer

    def take_up(self) -> None:
        """Hold the model's present parameters, keeping what was learned about the others."""
        present = {parameter.name for parameter in self._objective.parameters()}
        if self._missing() or any(p.name not in present for p in parameters_of(self.optimizer)):
            take_parameters(self.optimizer, self._make())

    def check(self) -> None:
        """Refuse parameters that have come in the middle of `fit`, and would not be trained."""
        if missing := self._missing():
            raise ConfigError(
                f"{missing[0]} was added or unfrozen during fit, and the default optimizer does "
                "not hold it. Change the model between two calls of fit or in around_fit, or let "
                "make_optimizer pass frozen parameters too."
            )

    def _missing(self) -> list[str]:
        known = self._offered | {parameter.name for parameter in parameters_of(self.optimizer)}
        named = self._objective.model.named_parameters()
        return [path for path, p in named if not p.stop_gradient and p.name not in known]

    def _make(self) -> Optimizer:
        model = self._objective.model
        self._offered = {p.name for p in model.parameters() if not p.stop_gradient}
        if hasattr(model, "make_optimizer"):
            return model.make_optimizer(self._schedule)
        if hasattr(model, "configure_optimizers"):
            raise ConfigError(
                f"{type(model).__name__}.configure_optimizers would not be called. Rename it to "
                "make_optimizer(self, schedule) and return the optimizer, with any scheduler as "
                "its learning rate; or pass the optimizer to the Trainer."
            )
        if not model.parameters():
            raise ConfigError("the model has no parameters to train")
        if len(self._objective.parameters()) > len(model.parameters()):
            _check_loss_is_frozen(self._objective)
        return paddle.optimizer.Adam(parameters=model.parameters())


def _check_loss_is_frozen(objective: Objective) -> None:
    own = {id(parameter) for parameter in objective.model.parameters()}
    if any(id(p) not in own and not p.stop_gradient for p in objective.parameters()):
        raise ConfigError(
            "the loss has trainable parameters, which the default optimizer would not train. Make "
            "it a sublayer of the model, or set their stop_gradient to True."
        )


def check_optimizer(optimizer: Any, model: paddle.nn.Layer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer= takes a Paddle optimizer, not {optimizer!r}")
    own = {id(parameter) for parameter in model.parameters()}
    foreign = [p for p in parameters_of(optimizer) if id(p) not in own]
    if foreign:
        raise ConfigError(
            f"the optimizer holds {len(foreign)} parameters that are not in this model, such as "
            f"{foreign[0].name}. Build it with parameters=model.parameters() of the model that you "
            "pass to the Trainer, after any layer is replaced; a loss with parameters must be a "
            "sublayer of that model."
        )
