"""`optimizer.step()` without its Python.

`step` spends most of a small model's update on looking up what never changes. For the common
optimizers this looks it up once, and calls Paddle's multi-tensor kernels. Paddle's own
`use_multi_tensor` assumes that every parameter has a gradient in every step, and has no AdamW.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops
from paddle.optimizer import SGD, Adam, AdamW, Momentum, Optimizer

from fleettrain.compat.optimizers.state import create_state
from fleettrain.compat.tensors import divide_all, queued_squared_norm, squared_norm

Tensors = list[paddle.Tensor]
Pairs = list[tuple[paddle.Tensor, paddle.Tensor]]
Kernel = Callable[[Tensors, paddle.Tensor], None]

# The kernels' arguments change without notice: later GPU kernels take the rate as float64.
TESTED = ("2.6.2", "3.3.1")
# Paddle 3 added AMSGrad's accumulator and switch to the Adam kernels.
_AMSGRAD = "amsgrad" in inspect.signature(Adam).parameters
_NO_SLOT, _OFF = ([None], [False]) if _AMSGRAD else ([], [])


def speed_of(parameter: paddle.Tensor) -> Any:
    """The parameter's own factor on the learning rate."""
    return parameter.optimize_attr.get("learning_rate", 1.0)


def _adam(optimizer: Optimizer, parameters: Tensors) -> Kernel:
    """Adam and AdamW. On a CPU the merged kernel takes a quarter of the single one's time."""
    first, second, *powers = (
        [optimizer._get_accumulator(name, p) for p in parameters]
        for name in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
    )
    state = [first, second, *_NO_SLOT, *powers, None]
    applies = getattr(optimizer, "_apply_decay_param_fun", None) or (lambda name: True)
    speeds = [speed_of(p) for p in parameters]
    decayed = [(p, speed_of(p)) for p in parameters if type(optimizer) is AdamW and applies(p.name)]
    others = set(speeds) - {1.0}

    def update(gradients: Tensors, rate: paddle.Tensor) -> None:
        for parameter, speed in decayed:
            kept = 1 - optimizer.get_lr() * speed * optimizer._weight_decay
            _C_ops.scale_(parameter, kept, 0.0, True)
        rates = [rate] * len(parameters)
        if others:
            scaled = {speed: rate * speed for speed in others}
            rates = [scaled.get(speed, rate) for speed in speeds]
        options = optimizer._beta1, optimizer._beta2, optimizer._epsilon, False, False, *_OFF
        _C_ops.merged_adam_(parameters, gradients, rates, *state, *options)

    return update


def _momentum(optimizer: Optimizer, parameters: Tensors) -> Kernel:
    velocities = [optimizer._get_accumulator("velocity", p) for p in parameters]
    methods = [optimizer._regularization_method] * len(parameters)
    strengths = [optimizer._regularization_coeff] * len(parameters)

    def update(gradients: Tensors, rate: paddle.Tensor) -> None:
        options = optimizer._momentum, optimizer._use_nesterov, methods, strengths, False
        _C_ops.merged_momentum_(
            parameters, gradients, velocities, [rate], None, *options, optimizer._rescale_grad
        )

    return update


def _sgd(optimizer: Optimizer, parameters: Tensors) -> Kernel:
    def update(gradients: Tensors, rate: paddle.Tensor) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            _C_ops.sgd_(parameter, rate, gradient, None, False)

    return update


_KERNELS = {Adam: _adam, AdamW: _adam, Momentum: _momentum, SGD: _sgd}


def is_plain(optimizer: Optimizer, parameters: Tensors, gradients: Tensors) -> bool:
    """Whether `optimizer.step()` would do no more than the kernels here."""
    names = ["_beta1", "_beta2", "_epsilon"] + ["_weight_decay"] * (type(optimizer) is AdamW)
    numbers = [getattr(optimizer, name, 0.0) for name in names]  # each may be a tensor
    return (
        type(optimizer) in _KERNELS
        and "step" not in vars(optimizer)
        and not isinstance(optimizer._parameter_list[0], dict)
        and not getattr(optimizer, "_amsgrad", False)
        and not getattr(optimizer, "_use_multi_tensor", False)
        and getattr(optimizer, "_lr_ratio", None) is None
        and all(isinstance(number, float) for number in numbers)
        and all(p.dtype == paddle.float32 and p.regularizer is None for p in parameters)
        and all(isinstance(speed_of(p), int | float) for p in parameters)
        and (_KERNELS[type(optimizer)] is _adam or all(speed_of(p) == 1.0 for p in parameters))
        and not any(g.is_selected_rows() for g in gradients)
    )


def clipped(clip: Any, pairs: Pairs) -> Pairs:
    """`clip(pairs)`, for pairs of a parameter and its gradient. It may work in place."""
    if not (clip and pairs):
        return pairs
    if type(clip) is not paddle.nn.ClipGradByGlobalNorm or any(
        g.is_selected_rows() for _, g in pairs
    ):
        return clip(pairs)
    # Paddle multiplies every gradient by a tensor, even by 1, each in an operation of its own.
    gradients = [g for p, g in pairs if getattr(p, "need_clip", True)]
    if gradients and not gradients[0].place.is_cpu_place():
        if any(g.dtype != paddle.float32 for g in gradients):
            return clip(pairs)
        excess = queued_squared_norm(gradients).sqrt() / clip.clip_norm
        divide_all(gradients, excess.clip(min=1.0).unsqueeze(0))
        return pairs
    norm = math.sqrt(squared_norm(gradients))
    for gradient in gradients if norm > clip.clip_norm else ():
        _C_ops.scale_(gradient, clip.clip_norm / norm, 0.0, True)
    return pairs


def direct_update(
    optimizer: Optimizer, parameters: Tensors, gradients: Tensors
) -> Callable[[Tensors], None] | None:
    """A function of the gradients that stands in for `optimizer.step()`, if there is one."""
    if paddle.__version__ not in TESTED:
        return None
    if not parameters or not is_plain(optimizer, parameters, gradients):
        return None
    create_state(optimizer, parameters)
    kernel = _KERNELS[type(optimizer)](optimizer, parameters)
    rate, rate_value = paddle.zeros([], "float32"), 0.0

    def update(gradients: Tensors) -> None:
        nonlocal rate, rate_value
        tracer = paddle.base.framework._dygraph_tracer()
        had_grad, tracer._has_grad = tracer._has_grad, False
        try:
            if (value := optimizer.get_lr()) != rate_value:
                rate, rate_value = paddle.full([], value, "float32"), value
            if optimizer._grad_clip is not None or optimizer.regularization is not None:
                pairs = clipped(optimizer._grad_clip, list(zip(parameters, gradients, strict=True)))
                if optimizer.regularization is not None:
                    pairs = optimizer.append_regularization_ops(pairs, optimizer.regularization)
                gradients = [gradient for _, gradient in pairs]
            kernel(gradients, rate)
        finally:
            tracer._has_grad = had_grad

    return update
