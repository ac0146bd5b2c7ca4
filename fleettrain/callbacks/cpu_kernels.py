"""Our CPU kernels for the ResNets and VGGs that come straight from `paddle.vision`."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.vision.models import VGG, ResNet

from fleettrain.callbacks.base import Around, Callback
from fleettrain.core.state import State
from fleettrain.utils.patching import patched


class CpuKernels(Callback):
    """The Trainer adds this itself. The networks are as they were outside the two passes."""

    def __init__(self) -> None:
        self._forwards = [(kind, _on_our_kernels(kind.forward)) for kind in (ResNet, VGG)]

    @classmethod
    def needed(cls, state: State, compiled: bool) -> list[Callback]:
        """One of these if the model has such a network, or else none."""
        stock = ResNet.forward, VGG.forward
        found = any(type(layer).forward in stock for layer in state.model.sublayers(True))
        return [cls()] if found and state.device == "cpu" and not compiled else []

    @contextmanager
    def around_forward(self, state: State) -> Iterator[None]:
        first, second = (patched(kind, "forward", forward) for kind, forward in self._forwards)
        with first, second:
            yield

    def around_backward(self, state: State) -> Around:
        return self.around_forward(state)  # for what is recomputed


def _on_our_kernels(stock: Any) -> Any:
    from fleettrain.cpu import rules
    from fleettrain.cpu.images import recording

    @functools.wraps(stock)  # by which `to_static` finds the network's own
    def forward(self: paddle.nn.Layer, x: paddle.Tensor) -> paddle.Tensor:
        return recording.network(self, stock, x) if rules.applies(x) else stock(self, x)

    return forward
