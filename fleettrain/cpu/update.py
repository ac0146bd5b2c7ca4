"""Clipping, weight decay and the optimizer's step in one sweep over memory, on all threads."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer import Momentum, Optimizer

from fleettrain.compat.optimizers import plain
from fleettrain.cpu import rules
from fleettrain.cpu.kernel import Kernel

#: A smaller model gains less than the kernels take to load.
FEWEST_WEIGHTS = 2**17
_BLOCK, _FLOAT = 2**14, paddle.float32
_squares, _adam, _momentum = (Kernel("update", name) for name in ("squares", "adam", "momentum"))


def fused_update(
    optimizer: Optimizer, parameters: list[Tensor], gradients: list[Tensor]
) -> "FusedUpdate | None":
    """What stands in for `optimizer.step()` on these parameters, if our kernels can."""
    if sum(math.prod(each.shape) for each in parameters) < FEWEST_WEIGHTS:
        return None
    if not rules.applies(*parameters, *gradients) or plain.l2_decay(optimizer) is None:
        return None
    if not (moved := plain.moved_by(optimizer, parameters, gradients)):
        return None
    fits = all(
        rules.applies(*each.state)
        and all(t.is_contiguous() for t in (each.parameter, *each.state))
        and all(t.shape == each.parameter.shape for t in each.state[:2])
        for each in moved
    )
    return FusedUpdate(optimizer, moved) if fits else None


class FusedUpdate:
    """Called with the gradients of the `moved` parameters, in their order."""

    def __init__(self, optimizer: Optimizer, moved: list[plain.Moved]) -> None:
        self._optimizer, self._moved = optimizer, moved
        self._tasks = [_tasks(each.parameter) for each in moved]

    def __call__(self, gradients: list[Tensor]) -> None:
        optimizer, scale = self._optimizer, 1.0
        if type(clip := plain.clip_of(optimizer)) is paddle.nn.ClipGradByGlobalNorm:
            both = zip(self._moved, gradients, strict=True)
            norm = math.sqrt(squared_norm(gradient for each, gradient in both if each.clipped))
            scale = clip.clip_norm / norm if norm > clip.clip_norm else 1.0
        elif clip:
            pairs = [(each.parameter, g) for each, g in zip(self._moved, gradients, strict=True)]
            with paddle.no_grad():
                gradients = [gradient for _, gradient in clip(pairs)]
        step = self._momentum if type(optimizer) is Momentum else self._adam
        rate, decay = optimizer.get_lr(), plain.l2_decay(optimizer)
        for each, tasks, gradient in zip(self._moved, self._tasks, gradients, strict=True):
            if _tasks(gradient := _plain(gradient)) != tasks:
                raise RuntimeError(
                    f"the gradient of {each.parameter.name} has the shape {gradient.shape}. "
                    "Keep the shape of a parameter and of its gradient during fit"
                )
            memory = each.parameter.data_ptr(), gradient.data_ptr()
            step(each, (*tasks, *memory, scale if each.clipped else 1.0, decay), rate * each.speed)

    def _adam(self, moved: plain.Moved, common: tuple[Any, ...], rate: float) -> None:
        beta1, beta2, epsilon, decay = plain.adam_settings(self._optimizer)
        first, second, *rest = [tensor.data_ptr() for tensor in moved.state]
        power1, power2 = map(ctypes.c_float.from_address, rest)
        unbiased, kept = math.sqrt(1 - power2.value), 1 - rate * decay * moved.decayed
        step = rate * unbiased / (1 - power1.value)
        _adam(*common, step, first, second, kept, beta1, beta2, epsilon * unbiased)
        power1.value *= ctypes.c_float(beta1).value  # as Paddle rounds it
        power2.value *= ctypes.c_float(beta2).value

    def _momentum(self, moved: plain.Moved, common: tuple[Any, ...], rate: float) -> None:
        velocity = moved.state[0].data_ptr()
        _momentum(*common, rate, velocity, *plain.momentum_settings(self._optimizer))


def squared_norm(tensors: Iterable[Tensor]) -> float:
    """The sum of the squares of all values in some CPU tensors."""
    total = 0.0
    for tensor in map(_plain, tensors):
        tasks = _tasks(tensor)
        sums = (ctypes.c_float * tasks[0])()
        _squares(*tasks, tensor.data_ptr(), ctypes.addressof(sums))
        total += sum(sums[:])
    return total


def _tasks(tensor: Tensor) -> tuple[int, int, int]:
    size = math.prod(tensor.shape)
    return -(-size // _BLOCK), _BLOCK, size


def _plain(gradient: Tensor) -> Tensor:
    """A hook may have left a view, or another type."""
    return rules.contiguous(gradient if gradient.dtype == _FLOAT else gradient.astype(_FLOAT))
