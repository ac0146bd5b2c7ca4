"""Training and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle.nn import Layer

from fleettrain.core.objective import Objective
from fleettrain.core.state import State

_NO_LAYERS = Layer("mode")  # its `train` and `eval` set only Paddle's global mode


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
    # Paddle's own calls would slow `predict_batches`, which switches for each batch.
    for layer, _ in before:
        vars(layer)["training"] = training
    name = "train" if training else "eval"
    getattr(_NO_LAYERS, name)()
    # The model may override its call, as to keep BatchNorm frozen.
    if getattr(own := getattr(objective.model, name), "__func__", None) is not getattr(Layer, name):
        own()
    for layer in kept:
        vars(layer)["training"] = False
    was_training, state.training = state.training, training
    try:
        yield
    finally:
        state.training = was_training
        _NO_LAYERS.train() if before[0][1] else _NO_LAYERS.eval()
        if was_training:
            objective.model.train()
        for layer, was in before:
            vars(layer)["training"] = was
