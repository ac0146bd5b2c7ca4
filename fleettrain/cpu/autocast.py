"""bfloat16 on the CPU, for the `Conv2D` and `Linear` layers of any model."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from paddle import Tensor, nn

from fleettrain.cpu import rules
from fleettrain.cpu.images.single import convolved
from fleettrain.cpu.linear import dtype_for, linear
from fleettrain.utils.patching import patched


def _linear(layer: nn.Linear, x: Tensor) -> Tensor | None:
    return None if dtype_for(layer.weight) == "float32" else linear(x, layer.weight, layer.bias)


@functools.lru_cache(16)
def _lowered(before: Any, operation: str, compute: Callable[..., Tensor | None]) -> Any:
    @functools.wraps(before)
    def forward(self: nn.Layer, *args: Any, **kwargs: Any) -> Tensor:
        given = [*args, *kwargs.values()]
        ours = len(given) == 1 and rules.applies(*given, self.weight, self.bias)
        result = compute(self, *given) if ours and operation in rules.lowered() else None
        return before(self, *args, **kwargs) if result is None else result

    vars(forward)["__signature__"] = inspect.signature(before)  # which `to_static` reads
    vars(forward)["stands_for"] = getattr(before, "stands_for", before)
    return forward


@contextmanager
def autocast(operations: Collection[str]) -> Iterator[None]:
    """Multiply in bfloat16 in those of "conv2d" and "matmul". What layers give stays float32."""
    # On the classes, so that a subclass keeps its own forward and the layers stay untouched.
    with (
        rules.lowering(operations),
        patched(nn.Conv2D, "forward", _lowered(nn.Conv2D.forward, "conv2d", convolved)),
        patched(nn.Linear, "forward", _lowered(nn.Linear.forward, "matmul", _linear)),
    ):
        yield
