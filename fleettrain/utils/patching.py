"""The one reversible way to patch an attribute or a layer's `forward`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

_ABSENT = object()


@contextmanager
def patched(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, a class or an instance for the length of the block.

    The attribute need not exist, and may be `__class__`. An instance's own `__setattr__` is passed
    by, so a layer does not take `value` for a parameter, a buffer or a sublayer.
    """
    plain: Any = type(target) if isinstance(target, type) else object
    before = type(target) if name == "__class__" else vars(target).get(name, _ABSENT)
    plain.__setattr__(target, name, value)
    try:
        yield
    finally:
        if before is not _ABSENT:
            plain.__setattr__(target, name, before)
        elif name in vars(target):
            plain.__delattr__(target, name)


def patched_forward(layer: object, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Run `forward(layer, stock, *args, **kwargs)` in place of one layer's `forward`.

    `stock` is the bound `forward` that it stands in for, so patches nest. The patch is a method,
    so a deep copy of the layer runs on its own weights.
    """
    own = vars(layer).get("forward")

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = type(self).forward.__get__(self) if own is None else own
        if isinstance(stock, MethodType) and stock.__self__ is layer:
            stock = MethodType(stock.__func__, self)
        return forward(self, stock, *args, **kwargs)

    return patched(layer, "forward", MethodType(method, layer))
