"""The methods by which a model takes over part of a step."""

import inspect
import re
from collections.abc import Mapping
from copy import copy
from typing import Any

import paddle

from fleettrain.compat.optimizers.state import parameters_of
from fleettrain.core.batch.roles import WEIGHT_KEY
from fleettrain.core.loss.arguments import parameters
from fleettrain.errors import ConfigError

TURN = "optimizer_index"


def has_method(model: paddle.nn.Layer, name: str) -> bool:
    """Whether `model` has the step `name`. Refuses one that needs more than a step is given."""
    if not hasattr(model, name):
        return False
    allowed = [TURN] if name == "training_step" else []
    for each in list(parameters(getattr(model, name)).values())[1:]:
        starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        needed = each.default is inspect.Parameter.empty and not starred
        if each.name not in allowed and (needed or re.match(r"opt\w*_i(dx|ndex|d)$", each.name)):
            raise ConfigError(
                f"{type(model).__name__}.{name} cannot be given {each.name!r}. Write {name}(self, "
                "batch)"
                + (f", or {name}(self, batch, {TURN}) for optimizers in turns" * bool(allowed))
                + ". Rename configure_optimizers to make_optimizer(self, schedule) too"
                * hasattr(model, "configure_optimizers")
            )
    return True


def refuse_own_update(model: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer) -> None:
    """Called before an optimizer steps within `training_step`. It may move other tensors."""
    if not {id(p) for p in model.parameters()}.isdisjoint(map(id, parameters_of(optimizer))):
        raise ConfigError(
            f"training_step steps an optimizer ({type(optimizer).__name__}) by itself. The ranks "
            "would not share that update, nor would checkpoints keep its state. Give the Trainer "
            "all optimizers, as in Trainer(model, [first, second]), and return the loss of each "
            f"from training_step(self, batch, {TURN})"
        )


def own_copy(batch: Any) -> Any:
    """A step gets a dict of its own, from which it may pop."""
    return copy(batch) if isinstance(batch, (dict, list)) else batch


def weights_of(batch: Any) -> Any:
    """The sample weights in a whole batch, if it has any."""
    return batch.get(WEIGHT_KEY) if isinstance(batch, Mapping) else getattr(batch, WEIGHT_KEY, None)
