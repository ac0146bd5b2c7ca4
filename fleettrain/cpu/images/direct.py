"""oneDNN's own convolution and pooling, in float32 or bfloat16."""

from typing import Any

from paddle import Tensor

from fleettrain.compat.image_layers import Window
from fleettrain.compat.kernels import empty
from fleettrain.cpu import onednn
from fleettrain.cpu.onednn import (
    ANY,
    BIAS,
    DIFF_BIAS,
    DIFF_DST,
    DIFF_SRC,
    DIFF_WEIGHTS,
    DST,
    SRC,
    TRAINING,
    WEIGHTS,
    WORKSPACE,
    Layout,
    primitive,
)

_DIRECT, _MAX, _AVERAGE = 1, 0x1FF, 0x2FF


def channels_last(shape: Any, dtype: str) -> Layout:
    """An activation of `shape`. oneDNN lists the channels second, wherever they lie."""
    n, h, w, c = shape
    return Layout((n, c, h, w), dtype, (h * w * c, 1, w * c, c))


def _if_any(role: int, tensors: Any) -> dict[int, Tensor]:
    return {role: tensors[0]} if tensors else {}


def _gaps(window: Window) -> tuple[int, ...]:
    return tuple(step - 1 for step in window.dilation)  # oneDNN's dilation counts from zero


class Direct:
    """A convolution. The weights, the bias and their gradients are float32 whatever `dtype` is."""

    def __init__(
        self,
        source: tuple[int, ...],
        filters: int,
        window: Window,
        groups: int,
        bias: bool,
        dtype: str,
    ) -> None:
        self.dtype, self._source = dtype, source
        self._result = (source[0], *window.output(source[1:3]), filters)
        x, y = channels_last(source, dtype), channels_last(self._result, dtype)
        dims = (filters // groups, source[3] // groups, *window.size)
        self._plain = Layout((groups, *dims) if groups > 1 else dims)
        w, dw = Layout(self._plain.dims, dtype, ANY), self._plain._replace(strides=ANY)
        b = Layout((filters,)) if bias else None
        steps = window.stride, _gaps(window), window.before, window.after
        self._forward = hint = primitive(
            "convolution_forward", TRAINING, _DIRECT, x, w, b, y, *steps
        )
        self._data = hint and primitive("convolution_backward_data", _DIRECT, x, w, y, *steps, hint)
        self._weights = hint and primitive(
            "convolution_backward_weights", _DIRECT, x, dw, b, y, *steps, hint
        )
        #: Whether oneDNN has optimised code for all three passes.
        self.exists = bool(self._data and self._weights)
        if self.exists:
            self._for_forward, self._for_data = (
                hint.chosen(WEIGHTS, w),
                self._data.chosen(WEIGHTS, w),
            )
            self._from_weights = self._weights.chosen(DIFF_WEIGHTS, dw)

    def forward(self, x: Tensor, weight: Tensor, *bias: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `backward` needs."""
        y, ordered = (
            empty(self._result, self.dtype),
            onednn.reorder(weight, self._plain, self._for_forward),
        )
        self._forward.run({SRC: x, WEIGHTS: ordered, DST: y, **_if_any(BIAS, bias)})
        return y, [x, weight]

    def backward(self, dy: Tensor, saved: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
        """The gradients of the input, the weight and any bias, where they are needed."""
        (x, weight), dx, dw = saved, None, None
        db = [empty(self._result[3:]) for _ in needs[2:]]
        if any(needs[1:]):
            ordered, of_bias = self._from_weights.empty(), _if_any(DIFF_BIAS, db)
            self._weights.run({SRC: x, DIFF_DST: dy, DIFF_WEIGHTS: ordered, **of_bias})
            dw = onednn.reorder(ordered, self._from_weights, self._plain, empty(weight.shape))
        if needs[0]:  # last, so that it is still in the cache for the next layer
            ordered = onednn.reorder(weight, self._plain, self._for_data)
            dx = empty(self._source, self.dtype)
            self._data.run({DIFF_DST: dy, WEIGHTS: ordered, DIFF_SRC: dx})
        return [dx, dw, *db]


class Pooling:
    """The largest value in each window, or the mean."""

    def __init__(self, source: tuple[int, ...], window: Window, largest: bool, dtype: str) -> None:
        self.dtype, self._source, self._largest = dtype, source, largest
        self._result = (source[0], *window.output(source[1:3]), source[3])
        x, y = channels_last(source, dtype), channels_last(self._result, dtype)
        steps = window.stride, window.size, _gaps(window), window.before, window.after
        kind = _MAX if largest else _AVERAGE
        self._forward = hint = primitive("pooling_forward", TRAINING, kind, x, y, *steps)
        self._backward = hint and primitive("pooling_backward", kind, x, y, *steps, hint)
        self.exists = bool(self._backward)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and where each largest value was."""
        y = empty(self._result, self.dtype)
        places = [empty([self._forward.bytes(WORKSPACE)], "uint8")] if self._largest else []
        self._forward.run({SRC: x, DST: y, **_if_any(WORKSPACE, places)})
        return y, places

    def backward(self, dy: Tensor, saved: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
        """The gradient of the input."""
        dx = empty(self._source, self.dtype)
        self._backward.run({DIFF_DST: dy, DIFF_SRC: dx, **_if_any(WORKSPACE, saved)})
        return [dx]
