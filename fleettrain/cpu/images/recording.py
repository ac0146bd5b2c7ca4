"""Running the networks of `paddle.vision` on our kernels, without stating them again.

A network's own `forward` is called with stand-ins for its layers, which write their steps on a
tape. A layer that is unknown, or has a hook or a patch, is called as ever, between two tapes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import Tensor, nn

from fleettrain.compat import image_layers
from fleettrain.compat.image_layers import Window
from fleettrain.compat.kernels import has_hooks
from fleettrain.cpu import rules
from fleettrain.cpu.images import methods
from fleettrain.cpu.images.norm import WIDTH
from fleettrain.cpu.images.steps import Normalise, Windowed
from fleettrain.cpu.images.tape import INPUT, Step, Tape


class _Unsupported(Exception):
    pass


def _require(condition: Any) -> Any:
    if not condition:
        raise _Unsupported
    return condition


class _Activation:
    """What `step` will give, of `shape` with channels last."""

    def __init__(self, tape: Tape, shape: tuple[int, ...], step: Step | None = None) -> None:
        self.tape, self.shape, self.step = tape, shape, step
        self.name = id(step) if step else INPUT

    def then(self, step: Step, shape: tuple[int, ...] | None = None) -> "_Activation":
        _require((shape or self.shape)[3] % WIDTH == 0)
        self.tape.steps.append(step)
        return _Activation(self.tape, shape or self.shape, step)

    def __add__(self, other: "_Activation") -> "_Activation":
        step: Any = self.step
        _require(isinstance(step, Normalise) and not step.relu and self.shape == other.shape)
        step.inputs.append(other.name)
        self.tape.steps.remove(step)  # the shortcut's own steps come first
        return self.then(step)


def _convolution(layer: nn.Conv2D, x: _Activation) -> _Activation:
    window, groups = _require(image_layers.convolution(layer, x.shape))
    filters = layer.weight.shape[0]
    method = _require(methods.convolution(x.shape, filters, window, groups, x.tape.dtype))
    step = Windowed(x.name, [layer.weight], method)
    x = x.then(step, (x.shape[0], *window.output(x.shape[1:3]), filters))
    return x if layer.bias is None else x.then(Normalise(x.name, bias=layer.bias))


def _norm(layer: nn.Layer, x: _Activation) -> _Activation:
    norm = _require(image_layers.statistics(layer, x.shape[3]))
    return x.then(Normalise(x.name, norm))


def _relu(_: nn.Layer, x: _Activation) -> _Activation:
    if not isinstance(x.step, Normalise):
        x = x.then(Normalise(x.name))
    x.step.relu = True  # type: ignore[union-attr]
    return x


def _pool(layer: nn.Layer, x: _Activation) -> _Activation:
    window: Window = _require(image_layers.pooling(layer, x.shape))
    largest = isinstance(layer, nn.MaxPool2D)
    method = _require(methods.pooling(x.shape, window, largest, x.tape.dtype))
    shape = (x.shape[0], *window.output(x.shape[1:3]), x.shape[3])
    return x.then(Windowed(x.name, [], method), shape)


def _block(layer: nn.Layer, x: _Activation) -> _Activation:
    return _stock_forward(layer)(_StandIn(layer, lambda _, part, x: _record(part, x)), x)


def _sequence(layer: nn.Layer, x: Any, call: Any = None) -> Any:
    for part in image_layers.in_order(layer):
        x = (call or _record)(part, x)
    return x


_RECORDERS: dict[str, Callable[[Any, _Activation], _Activation]] = {
    "Conv2D.forward": _convolution,
    "_BatchNormBase.forward": _norm,
    "ReLU.forward": _relu,
    "MaxPool2D.forward": _pool,
    "AdaptiveAvgPool2D.forward": _pool,
    "Identity.forward": lambda _, x: x,
    "Sequential.forward": _sequence,
    "BasicBlock.forward": _block,
    "BottleneckBlock.forward": _block,
}


def _stock_forward(layer: nn.Layer) -> Any:
    forward = type(layer).forward
    return getattr(forward, "stands_for", forward)


def _recorder(layer: nn.Layer) -> Any:
    forward = _stock_forward(layer)
    known = getattr(forward, "__module__", "").startswith("paddle.") and not has_hooks(layer)
    return _RECORDERS.get(forward.__qualname__) if known else None


def _record(layer: nn.Layer, x: _Activation) -> _Activation:
    return _require(_recorder(layer))(layer, x)


class _StandIn:
    """`layer`, whose sublayers are called through `call(name, sublayer, x)`."""

    def __init__(self, layer: nn.Layer, call: Callable[[str, nn.Layer, Any], Any]) -> None:
        self._layer, self._call = layer, call

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return partial(self._call, name, value) if isinstance(value, nn.Layer) else value


def _computed(x: Any) -> Any:
    if not isinstance(x, _Activation):
        return x
    return x.tape.run() if x.tape.steps else x.tape.x


def _attempt(record: Any, layer: nn.Layer, x: Any, otherwise: Any) -> Any:
    """Record all of `layer`, or else call `otherwise`. Nothing but the layer may use `x`."""
    if isinstance(x, Tensor) and x.ndim == 4 and rules.applies(x):
        n, c, h, w = x.shape
        x = _Activation(Tape(x, rules.precision("conv2d")), (n, h, w, c))
    if isinstance(x, _Activation):
        length = len(x.tape.steps)
        try:
            return record(layer, x)
        except _Unsupported:
            del x.tape.steps[length:]
    return otherwise(_computed(x))


def _through(layer: nn.Layer, x: Any) -> Any:
    if _recorder(layer) is _sequence:
        return _sequence(layer, x, _through)
    return _attempt(_record, layer, x, layer)


def block(layer: nn.Layer, x: Tensor) -> Tensor:
    """The `forward` of a residual block that is called on its own."""
    return _computed(_attempt(_block, layer, x, partial(_stock_forward(layer), layer)))


def chain(layers: nn.Sequential, x: Tensor) -> Tensor:
    """The `forward` of a `Sequential`."""
    return _computed(_sequence(layers, x, _through))


def network(model: nn.Layer, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
    """`stock`, the `forward` of a ResNet or a VGG. It hands on what `avgpool` gives to Paddle."""

    def call(name: str, layer: nn.Layer, x: Any) -> Any:
        x = _through(layer, x)
        return _computed(x) if name == "avgpool" or not model.with_pool else x

    return _computed(stock(_StandIn(model, call), x))
