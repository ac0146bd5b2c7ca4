"""From a pair of kernels to an operation that Paddle differentiates."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import paddle
from paddle import Tensor

from fleettrain.compat.py_layer import differentiable
from fleettrain.cpu import rules

#: From whether it trains, and the inputs, to the output and then what the backward pass needs.
Forward = Callable[..., Sequence[Tensor]]
#: From the inputs that need a gradient, as flags, the output's gradient and what was kept, to a
#: gradient for each input. That may be None where none is needed.
Backward = Callable[..., Sequence[Any]]


def operation(
    name: str, forward: Forward, backward: Backward, *inputs: Tensor, twice: Backward | None = None
) -> Tensor:
    """The output for `inputs`. The kernels get contiguous tensors.

    Args:
        twice: `backward` in Paddle's own operations. Without it a second derivative is refused.
    """
    inputs = tuple(map(rules.contiguous, inputs))
    needed = [not each.stop_gradient for each in inputs]
    if not (any(needed) and paddle.is_grad_enabled()):
        return forward(False, *inputs)[0]

    def onward(ctx: Any) -> Tensor:
        out, *kept = forward(True, *inputs)
        ctx.save_for_backward(*kept)  # by which Recompute drops them, and makes others later
        ctx.versions = [(id(each), each.inplace_version) for each in kept]
        return out

    def back(ctx: Any, gradient: Tensor) -> list[Tensor]:
        kept, recomputed = ctx.saved_tensor(), False
        for each, (identity, version) in zip(kept, ctx.versions, strict=True):
            recomputed |= id(each) != identity
            if not recomputed and each.inplace_version != version:  # a PyLayer would not notice
                raise RuntimeError(
                    f"an input of {name} was changed in place before the backward pass, which "
                    "needs it. Use an operation that returns a new tensor"
                )
        if twice and not recomputed and paddle.is_grad_enabled():
            return [*compress(twice(needed, gradient, *kept), needed)]
        rules.refuse_second_derivative(name)
        return [*compress(backward(needed, rules.contiguous(gradient), *kept), needed)]

    return differentiable(onward, back, [*compress(inputs, needed)])
