"""The settings and the state of Adam, AdamW and Momentum, for a kernel of our own."""

from typing import Any, NamedTuple

import paddle
from paddle.optimizer import Adam, AdamW, Momentum, Optimizer

from fleettrain.compat.optimizers.direct_update import is_plain, speed_of
from fleettrain.compat.optimizers.state import create_state

_ADAM = "moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"
_SLOTS = {Adam: _ADAM, AdamW: _ADAM, Momentum: ("velocity",)}


class Moved(NamedTuple):
    """A parameter with the optimizer's state for it, and its own factor on the learning rate."""

    parameter: paddle.Tensor
    state: list[paddle.Tensor]
    speed: float
    clipped: bool
    decayed: bool  # by AdamW


def moved_by(optimizer: Optimizer, parameters: Any, gradients: Any) -> list[Moved] | None:
    """None if the optimizer is of another kind, or has options that need its own `step`."""
    if type(optimizer) not in _SLOTS or not is_plain(optimizer, parameters, gradients):
        return None
    create_state(optimizer, parameters)
    applies = getattr(optimizer, "_apply_decay_param_fun", None) or (lambda name: True)
    return [
        Moved(
            each,
            [optimizer._get_accumulator(name, each) for name in _SLOTS[type(optimizer)]],
            speed_of(each),
            getattr(each, "need_clip", True),
            type(optimizer) is AdamW and bool(applies(each.name)),
        )
        for each in parameters
    ]


def clip_of(optimizer: Optimizer) -> Any:
    """The present `grad_clip`."""
    return optimizer._grad_clip


def l2_decay(optimizer: Optimizer) -> float | None:
    """The share of a weight that is added to its gradient. None for another regularizer."""
    if type(optimizer) is Momentum and optimizer._regularization_method == "l2_decay":
        return optimizer._regularization_coeff if optimizer.regularization is None else None
    if optimizer.regularization is None:
        return 0.0
    plain = type(optimizer.regularization) is paddle.regularizer.L2Decay
    return optimizer.regularization._coeff if plain and type(optimizer) is not Momentum else None


def adam_settings(optimizer: Optimizer) -> tuple[float, float, float, float]:
    """The two betas, epsilon, and AdamW's decay."""
    decay = optimizer._weight_decay if type(optimizer) is AdamW else 0.0
    return optimizer._beta1, optimizer._beta2, optimizer._epsilon, decay


def momentum_settings(optimizer: Optimizer) -> tuple[float, bool]:
    """The momentum, and whether it is Nesterov's. The CPU's kernel ignores `rescale_grad`."""
    return optimizer._momentum, bool(optimizer._use_nesterov)
