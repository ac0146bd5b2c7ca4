"""Where tracing silently differs from the dynamic graph: put right if possible, else an error."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.base import framework
from paddle.base.dygraph import base as dygraph
from paddle.nn import Layer

from fleettrain.strategies.static.compat.programs import PIR, is_variable, variable_of
from fleettrain.utils.patching import patched

_REFUSED = {
    "__bool__": "a traced tensor has no value for `if` to test; use paddle.where",
    "item": "a traced tensor has no value for item() to give; use detach()",
    "__setitem__": "a traced tensor cannot be changed in place; use paddle.where or paddle.concat",
}


def is_paddle(module: str) -> bool:
    """Whether a module is Paddle's, or stands between Paddle and its caller."""
    return module == __name__ or module.partition(".")[0] in ("paddle", "decorator", "contextlib")


def _called_by_paddle() -> bool:
    return is_paddle(sys._getframe(2).f_globals.get("__name__", ""))


def _refusing(stock: Callable[..., Any], message: str) -> Callable[..., Any]:
    def method(*arguments: Any) -> Any:
        if _called_by_paddle():
            return stock(*arguments)
        raise TypeError(message)

    return method


def _true_shape(stock: Any) -> property:
    """A size that depends on the data, as after a mask, reads as -1. Give a tensor in its place."""

    def shape(variable: Any) -> Any:
        sizes = stock.__get__(variable)
        if -1 not in sizes or _called_by_paddle():
            return list(sizes) if not PIR and not _called_by_paddle() else sizes
        found = paddle.shape(variable).astype("int64")
        return [found[axis] if size == -1 else size for axis, size in enumerate(sizes)]

    return property(shape)


@contextmanager
def _no_grad_honoured() -> Iterator[None]:
    """On Paddle 2.6 `no_grad` does nothing in a static graph."""
    modes, stock = [True], framework.Block.append_op

    def append_op(block: Any, *arguments: Any, **keywords: Any) -> Any:
        op = stock(block, *arguments, **keywords)
        for name in () if modes[-1] else op.output_arg_names:
            if not (variable := block._var_recursive(name)).persistable:
                variable.stop_gradient = True
        return op

    with (
        patched(dygraph, "is_grad_enabled", lambda: modes[-1]),
        patched(dygraph, "_set_grad_enabled", modes.append),
        patched(framework.Block, "append_op", append_op),
    ):
        yield


@contextmanager
def buffers_kept(model: Layer) -> Iterator[None]:
    """Give each layer back the tensors that its buffers were, should `forward` assign others."""
    before = [(layer, dict(layer._buffers)) for layer in model.sublayers(include_self=True)]
    try:
        yield
    finally:
        for layer, buffers in before:
            layer._buffers.update(buffers)


def _setting(stock: Callable[..., None]) -> Callable[..., None]:
    """A value that takes a gradient, such as `weight_norm`'s, loses it if copied into a buffer."""

    def set_attribute(layer: Layer, name: str, value: Any) -> None:
        if (
            name in vars(layer).get("_buffers", ())
            and is_variable(value)
            and not value.stop_gradient
        ):
            layer._buffers[name] = value
        else:
            stock(layer, name, value)

    return set_attribute


@contextmanager
def guarded(model: Layer) -> Iterator[None]:
    kind = paddle.pir.Value if PIR else framework.Variable
    with ExitStack() as stack:
        for name, message in _REFUSED.items():
            stock = getattr(kind, name, lambda _: True)
            stack.enter_context(patched(kind, name, _refusing(stock, message)))
        stack.enter_context(patched(kind, "shape", _true_shape(vars(kind)["shape"])))
        stack.enter_context(patched(Layer, "__setattr__", _setting(Layer.__setattr__)))
        stack.enter_context(buffers_kept(model))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "In static graph mode, .* does not perform inplace")
        for layer in model.sublayers() if PIR else ():
            if weights := vars(layer).get("_all_weights"):  # an RNN's list escapes the capture
                variables = [variable_of(weight) for weight in weights]
                stack.enter_context(patched(layer, "_all_weights", variables))
        if not PIR:
            stack.enter_context(_no_grad_honoured())
            for layer in model.sublayers():
                if isinstance(layer, paddle.nn.BatchNorm):  # its static form ignores eval()
                    stack.enter_context(patched(layer, "_is_test", not layer.training))
        yield
