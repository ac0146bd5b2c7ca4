"""Watching which of Paddle's operations a piece of code calls."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import framework
from paddle.base.layer_helper import LayerHelper
from paddle.jit.dy2static.program_translator import StaticFunction

#: Gets the kind of an operation, Paddle's own function, its arguments, its keywords and its result.
Observer = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any], Any], None]

TENSORS = (paddle.Tensor, framework.Variable, *filter(None, [getattr(paddle.pir, "Value", None)]))
Parameter = framework.EagerParamBase
_OLD = paddle.__version__.startswith("2.")

# Each kind, with its names as a method of tensors, a function of `paddle`, and a kernel.
# A function that is not listed, such as `F.sigmoid`, is seen through the kernel that it calls.
_NAMES = {
    "mean": ("mean", "mean", "mean_all"),
    "sum": ("sum", "sum", "sum"),
    "add": ("__add__ __radd__", "add", ""),
    "subtract": ("__sub__", "subtract", "subtract"),
    "subtract_from": ("__rsub__", "", ""),
    "multiply": ("__mul__ __rmul__", "multiply", "multiply"),
    "divide": ("__truediv__", "divide", "divide"),
    "negate": ("__neg__", "", ""),
    "add_n": ("", "add_n", ""),
    "stack": ("", "stack concat", ""),
    "reshape": ("astype cast reshape flatten squeeze unsqueeze", "cast reshape squeeze", "reshape"),
    "transpose": ("transpose t", "transpose", "transpose"),
    "product": ("__matmul__ matmul", "matmul", ""),
    "clip": ("clip", "clip maximum", ""),
    "index": ("__getitem__", "", ""),
    "select": ("masked_select nonzero any", "masked_select nonzero", ""),
    "look": ("", "count_nonzero", ""),  # by which 2.6 chooses what cross-entropy divides by
    "curve": (
        "__rtruediv__ __pow__ pow square abs sqrt exp norm",
        "pow square abs sqrt exp norm",
        "",
    ),
    "log": ("log", "log", "log_loss"),
    "sigmoid": ("sigmoid", "", "sigmoid logsigmoid"),
    "softmax": ("", "", "softmax log_softmax"),
    "cross_entropy": ("", "", "cross_entropy_with_softmax"),
    "nll": ("", "", "nll_loss"),
    "logit_loss": ("", "", "sigmoid_cross_entropy_with_logits"),
    "probability_loss": ("", "", "bce_loss"),
}


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


def _reduced_nll(each: Callable[[Any], Any], scores: Any, reduction: str) -> Any:
    """`nll_loss` as sums of its unreduced values, which `each` gives.

    The CPU kernel that reduces writes beyond its output for each label that it ignores.
    """
    total = paddle.sum(each(scores))
    if reduction == "sum":
        return total
    count = paddle.sum(each(paddle.full_like(scores, -1)).detach())  # of the labels' class weights
    return total / (count + (count == 0).astype(count.dtype))


def _mean_without_padding(args: tuple[Any, ...]) -> Any:
    """On 2.6, `F.cross_entropy` leaves -100 out of its mean, but not in a static graph."""
    caller = sys._getframe(2)
    if caller.f_code.co_name != "cross_entropy" or paddle.in_dynamic_mode():
        return None
    own = caller.f_locals
    if not caller.f_globals["__name__"].startswith("paddle.") or own["soft_label"]:
        return None
    count = paddle.sum((own["label"] != own["ignore_index"]).astype(args[0].dtype))
    return paddle.sum(args[0]) / (count + (count == 0).astype(count.dtype))


def _append_op(stock: Callable[..., Any], helper: Any, **op: Any) -> Any:
    """On Paddle 2.6 a static graph calls no kernels."""
    attrs, inputs = op.get("attrs", {}), op.get("inputs", {})
    if op.get("type") != "nll_loss" or attrs["reduction"] == "none" or not _thread.observer:
        return stock(helper, **op)
    rest = inputs["Label"], inputs.get("Weight"), attrs["ignore_index"], "none"
    nll_loss = paddle.nn.functional.nll_loss
    loss = _reduced_nll(lambda scores: nll_loss(scores, *rest), inputs["X"], attrs["reduction"])
    _thread.observer("reshape", stock, (loss,), {}, paddle.assign(loss, op["outputs"]["Out"]))


def _reporting(kind: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    if kind == "append_op":
        return lambda helper, *args, **op: (
            stock(helper, *args, **op) if args else _append_op(stock, helper, **op)
        )

    @functools.wraps(stock)
    def operation(*args: Any, **kwargs: Any) -> Any:
        if (observer := _thread.observer) is None:
            return stock(*args, **kwargs)
        if kind == "mean" and _OLD and (loss := _mean_without_padding(args)) is not None:
            return loss
        if kind == "nll" and args[4] != "none":
            return _reduced_nll(lambda x: operation(x, *args[1:4], "none")[0], *args[::4]), None
        _thread.observer = None  # what an operation is made of is not reported
        try:
            result = stock(*args, **kwargs)
            observer(kind, stock, args, kwargs, result)
            return result
        finally:
            _thread.observer = observer

    return operation


def _unwatched(_: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """`to_static` must find Paddle as it is, or it would compile the watching too."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (observer := _thread.observer) is None:
            return stock(*args, **kwargs)
        _thread.observer = None
        _EAGER.remove()
        try:
            return stock(*args, **kwargs)
        finally:
            _EAGER.apply()
            _thread.observer = observer

    return call


class _Patches:
    """Many patches as one. `patched` for each would cost five times as much, at every step."""

    def __init__(self, places: list[tuple[Any, str, str]]) -> None:
        found = [place for place in places if place[1] in vars(place[0])]
        self._places: list[list[Any]] = [[*place, None, None] for place in found]
        self._users, self._lock = 0, threading.Lock()

    def apply(self) -> None:
        with self._lock:
            self._users += 1
            for place in self._places if self._users == 1 else ():
                owner, name, kind, stock, patch = place
                if (present := owner.__dict__[name]) is not stock:
                    patch = (_unwatched if owner is StaticFunction else _reporting)(kind, present)
                    place[3:] = present, patch
                setattr(owner, name, patch)

    def remove(self) -> None:
        with self._lock:
            self._users -= 1
            for owner, name, _, stock, _ in () if self._users else self._places:
                setattr(owner, name, stock)


def _places(owner: Any, column: int) -> list[tuple[Any, str, str]]:
    return [(owner, name, kind) for kind, names in _NAMES.items() for name in names[column].split()]


_EAGER = _Patches(
    [
        *_places(paddle.Tensor, 0),
        *_places(paddle, 1),
        *_places(paddle._C_ops, 2),
        *((paddle.Tensor, name, "read") for name in ("item", "__float__", "__int__")),
        (paddle.linalg, "norm", "curve"),
        (StaticFunction, "__call__", ""),
    ]
)
_STATIC = _Patches(
    [
        *(place for kind in TENSORS[1:] for place in _places(kind, 0)),
        (LayerHelper, "append_op", "append_op"),
    ]
)


@contextmanager
def watched(observer: Observer) -> Iterator[None]:
    """Tell `observer` of each operation that this thread calls, in a dynamic or a static graph."""
    patches = [_EAGER] if paddle.in_dynamic_mode() else [_EAGER, _STATIC]
    before, _thread.observer = _thread.observer, observer
    for each in patches:
        each.apply()
    try:
        yield
    finally:
        _thread.observer = before
        for each in patches:
            each.remove()


def shape_of(tensor: Any) -> tuple[int, ...]:
    """The shape, with -1 for a size that a static graph learns only as it runs."""
    if type(tensor) is paddle.Tensor:
        return tuple(tensor.shape)
    return tuple(size if isinstance(size, int) else -1 for size in tensor.shape)


def is_mask(value: Any) -> bool:
    """Whether `value` is a tensor or an array of booleans."""
    return str(getattr(value, "dtype", "")).lower().endswith("bool")
