"""A `PyLayer` of several inputs, through which `paddle.grad` can reach just some of them.

Paddle wants None for each input that `paddle.grad` leaves out, and does not say which those are.
Paddle 3 makes no such demand on a list of inputs. Paddle 2.6 connects only the last of a list, so
there each input gets a layer of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from fleettrain.compat.kernels import empty

_LISTS = not paddle.__version__.startswith("2.")


def differentiable(
    forward: Callable[[Any], Tensor],
    backward: Callable[[Any, Tensor], Sequence[Tensor]],
    inputs: list[Tensor],
) -> Tensor:
    """`forward(ctx)`, for which `backward(ctx, gradient)` gives a gradient for each of `inputs`.

    Every one of the `inputs` must take a gradient. `backward` is kept, and `forward` is not.
    """
    if len(inputs) == 1:
        return _Layer.apply(inputs[0], forward, lambda ctx, given: backward(ctx, given)[0])
    if _LISTS:
        return _Layer.apply(inputs, forward, lambda ctx, given: (list(backward(ctx, given)),))
    waiting: dict[int, Tensor] = {}

    def hand_over(ctx: Any, given: Tensor) -> Tensor:
        waiting.update(enumerate(backward(ctx, given)))
        return _token()

    def link(place: int) -> Tensor:
        return _Layer.apply(inputs[place], _token, lambda *_: waiting.pop(place))

    return _Layer.apply(paddle._C_ops.add_n([*map(link, range(len(inputs)))]), forward, hand_over)


def _token(*_: Any) -> Tensor:
    """Its value is of no use. It only puts the layers' backward passes in order."""
    return empty([1]).zero_()


class _Layer(PyLayer):
    @staticmethod
    def forward(ctx: Any, _: Any, forward: Any, backward: Any) -> Tensor:
        ctx.differentiate = backward
        return forward(ctx)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.differentiate(ctx, gradient)
