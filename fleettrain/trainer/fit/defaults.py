"""What the Trainer chooses when the script does not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.optimizer import Optimizer

from fleettrain.compat.optimizers.state import parameters_of, scheduler_of, take_parameters
from fleettrain.core.objective import Objective
from fleettrain.core.recipe import Schedule
from fleettrain.errors import ConfigError
from fleettrain.utils.patching import patched


def default_metrics(objective: Objective) -> Any:
    return ["accuracy"] if objective.validation_loss.is_default else []


class DefaultOptimizers:
    """The model's own optimizers, or Adam. They follow the model as layers come, go and thaw."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.optimizers: list[Optimizer] = []
        self._offered: set[str] = set()  # what was trainable when the model last chose
        self._rates: list[tuple[paddle.Tensor, dict[str, float]]] = []

    def begin_fit(self, schedule: Schedule) -> list[Optimizer]:
        self._schedule = schedule
        # A default schedule spans one call of `fit`, so the next call needs a new one.
        if not self.optimizers or any(map(scheduler_of, self.optimizers)):
            self.optimizers = self._make()
        self.take_up()
        return list(self.optimizers)

    def take_up(self) -> None:
        """Hold the model's present parameters, keeping what was learned about the others."""
        present = {parameter.name for parameter in self._objective.parameters()}
        if self._missing() or not self._held() <= present:
            fresh = self._make()
            if len(fresh) != len(self.optimizers):
                raise ConfigError(
                    f"make_optimizer gave {len(self.optimizers)} optimizers, and now gives "
                    f"{len(fresh)}. Make a new Trainer for the changed model."
                )
            for optimizer, new in zip(self.optimizers, fresh, strict=True):
                take_parameters(optimizer, new)

    def _held(self) -> set[str]:
        return {p.name for optimizer in self.optimizers for p in parameters_of(optimizer)}

    def check(self) -> None:
        """Refuse parameters that have come in the middle of `fit`, and would not be trained."""
        if missing := self._missing():
            raise ConfigError(
                f"{missing[0]} was added or unfrozen during fit, and the default optimizer does "
                "not hold it. Change the model between two calls of fit or in around_fit, or let "
                "make_optimizer pass frozen parameters too."
            )

    def _missing(self) -> list[str]:
        known = self._offered | self._held()
        named = self._objective.model.named_parameters()
        return [path for path, p in named if not p.stop_gradient and p.name not in known]

    @contextmanager
    def rates_applied(self) -> Iterator[None]:
        """Give the parameters the rate factors that `make_optimizer` chose, as for a faster head.

        Paddle keeps those on the parameters, where they would hold for any later optimizer too.
        """
        with ExitStack() as stack:
            for parameter, options in self._rates:
                stack.enter_context(patched(parameter, "optimize_attr", options))
            yield

    def _ask_the_model(self) -> list[Optimizer]:
        model = self._objective.model
        before = [(p, dict(p.optimize_attr)) for p in model.parameters()]
        made = _listed(model.make_optimizer(self._schedule), "make_optimizer must return")
        self._rates = [(p, p.optimize_attr) for p, was in before if p.optimize_attr != was]
        for parameter, was in before:
            parameter.optimize_attr = was
        return made

    def _make(self) -> list[Optimizer]:
        model = self._objective.model
        self._offered = {p.name for p in model.parameters() if not p.stop_gradient}
        if hasattr(model, "make_optimizer"):
            return self._ask_the_model()
        if hasattr(model, "configure_optimizers"):
            raise ConfigError(
                f"{type(model).__name__}.configure_optimizers would not be called. Rename it to "
                "make_optimizer(self, schedule) and return the optimizer, with any scheduler as "
                "its learning rate; or pass the optimizer to the Trainer."
            )
        if self._objective.turns:
            raise ConfigError(
                "training_step takes an optimizer_index, so give the Trainer the optimizers, as in "
                "Trainer(model, [first, second]), or return that list from make_optimizer."
            )
        if not model.parameters():
            raise ConfigError(
                "the model has no parameters to train. "
                "Assign its layers to attributes, and keep several in an nn.LayerList"
            )
        if len(self._objective.parameters()) > len(model.parameters()):
            _check_loss_is_frozen(self._objective)
        return [paddle.optimizer.Adam(parameters=model.parameters())]


def _check_loss_is_frozen(objective: Objective) -> None:
    own = {id(parameter) for parameter in objective.model.parameters()}
    # A network in eval mode, as in a perceptual loss, is not meant to learn.
    learning = (p for s in objective.sublayers() if s.training for p in s.parameters(False))
    if any(id(p) not in own and not p.stop_gradient for p in learning):
        raise ConfigError(
            "the loss has trainable parameters, which the default optimizer would not train. Make "
            "it a sublayer of the model, or freeze them, with stop_gradient or eval()."
        )


def _listed(given: Any, rule: str) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise ConfigError(f"{rule} a Paddle optimizer, or a list of them, not {given!r}")
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ConfigError(f"{rule} a list of distinct optimizers, but this one holds one twice")
    return optimizers


def checked_optimizers(given: Any, model: paddle.nn.Layer) -> list[Optimizer]:
    """The script's optimizer, or its several, as a list."""
    optimizers = _listed(given, "optimizer= takes")
    own = {id(parameter) for parameter in model.parameters()}
    foreign = [p for each in optimizers for p in parameters_of(each) if id(p) not in own]
    if foreign:
        raise ConfigError(
            f"the optimizer holds {len(foreign)} parameters that are not in this model, such as "
            f"{foreign[0].name}. Build it with parameters=model.parameters() of the model that you "
            "pass to the Trainer, after any layer is replaced; a loss with parameters must be a "
            "sublayer of that model."
        )
    return optimizers
