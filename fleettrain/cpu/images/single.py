"""One convolution in bfloat16, between layers that are Paddle's."""

from functools import partial

import paddle
from paddle import Tensor, nn

from fleettrain.compat import image_layers
from fleettrain.compat.image_layers import Window
from fleettrain.cpu.images import methods
from fleettrain.cpu.images.steps import Windowed
from fleettrain.cpu.images.tape import INPUT, Tape


def convolved(layer: nn.Conv2D, x: Tensor) -> Tensor | None:
    """What the layer gives, or None if it must run in float32."""
    if x.ndim != 4:
        return None
    n, c, h, w = x.shape
    if not (options := image_layers.convolution(layer, (n, h, w, c))):
        return None
    weights = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    method = methods.in_bfloat16((n, h, w, c), weights[0].shape[0], *options, len(weights) > 1)
    if not method:
        return None
    tape = Tape(x, "bfloat16")
    tape.steps.append(Windowed(INPUT, weights, method))
    return tape.run(partial(_differentiable, *options))


def _differentiable(
    window: Window, groups: int, gradient: Tensor, x: Tensor, weight: Tensor, *bias: Tensor
) -> list[Tensor]:
    """The gradients by Paddle's operations, as for the penalty on a critic's gradient."""
    (n, _, h, w), (top, left), (bottom, right) = x.shape, window.before, window.after
    stride, dilation = list(window.stride), list(window.dilation)
    dx = nn.functional.conv2d_transpose(gradient, weight, None, stride, 0, 0, dilation, groups)
    unreached = [0, left + w + right - dx.shape[3], 0, top + h + bottom - dx.shape[2]]
    dx = nn.functional.pad(dx, unreached)[:, :, top : top + h, left : left + w]
    padded = nn.functional.pad(x, [left, right, top, bottom])
    patches = nn.functional.unfold(padded, list(window.size), stride, 0, dilation)
    pixels = patches.shape[2]
    pair = (each.reshape([n, groups, -1, pixels]) for each in (gradient, patches))
    dw = paddle.matmul(*pair, transpose_y=True).sum(0).reshape(weight.shape)
    return [dx, dw, *(gradient.sum([0, 2, 3]) for _ in bias)]
