"""Training and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle.nn import Layer

from fleettrain.core.objective import Objective
from fleettrain.core.state import State


def kept_in_eval(objective: Objective) -> list[Layer]:
    """The layers that the script has put in evaluation mode, unless they are the whole model."""
    model = objective.model.sublayers(include_self=True)
    whole = set() if any(layer.training for layer in model) else set(map(id, model))
    return [s for s in objective.sublayers() if not s.training and id(s) not in whole]


@contextmanager
def in_mode(objective: Objective, state: State, training: bool) -> Iterator[None]:
    """Set the mode, and put each layer back as it was afterwards."""
    before = [(layer, layer.training) for layer in objective.sublayers(include_self=True)]
    kept = kept_in_eval(objective) if training else []
    # The model's own call too, which it may override, as to keep BatchNorm frozen.
    for layer in (objective, objective.model):
        layer.train() if training else layer.eval()
    for layer in kept:
        vars(layer)["training"] = False
    was_training, state.training = state.training, training
    try:
        yield
    finally:
        state.training = was_training
        objective.train() if before[0][1] else objective.eval()  # Paddle has a global mode too
        if was_training:
            objective.model.train()
        for layer, was in before:
            vars(layer)["training"] = was
