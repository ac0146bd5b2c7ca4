"""Trading a second forward pass for activation memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import paddle
from paddle.nn import Layer

from fleettrain.callbacks.base import Callback, StandIn
from fleettrain.compat.recompute import recomputed
from fleettrain.core.state import State
from fleettrain.errors import ConfigError, suggest
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.utils.patching import patched_forward

Pattern = type[Layer] | str


class Recompute(Callback):
    """Drops the activations inside `layers`, and computes them again for the backward pass.

    Args:
        layers: classes, class names, or patterns of layer names such as "blocks.*". By default
            the model's `recompute_layers`. Where matches are nested, the outer one counts.

    Example:
        Trainer(model, callbacks=[Recompute(paddle.nn.TransformerEncoderLayer)])
    """

    def __init__(self, layers: Pattern | Iterable[Pattern] | None = None) -> None:
        self.layers = None if layers is None else _patterns(layers)

    def select(self, model: Layer) -> dict[str, Layer]:
        """The sublayers of `model` to recompute, by name."""
        patterns = self.layers
        if patterns is None:
            patterns = _patterns(getattr(model, "recompute_layers", ()))
        if not patterns:
            raise ConfigError("name the layers to recompute, as in Recompute([Block, 'encoder.*'])")
        # A container has no forward pass of its own.
        layers = {n: s for n, s in model.named_sublayers() if type(s).forward is not Layer.forward}
        for pattern in patterns:
            if not any(_matches(pattern, *item) for item in layers.items()):
                name = getattr(pattern, "__name__", str(pattern))
                known = {*layers, *(type(layer).__name__ for layer in layers.values())}
                raise ConfigError(f"{name!r} matches no layer of the model. {suggest(name, known)}")
        chosen: dict[str, Layer] = {}
        for name, layer in layers.items():
            nested = any(name.startswith(f"{outer}.") for outer in chosen)
            if not nested and any(_matches(pattern, name, layer) for pattern in patterns):
                if sparse_layers(layer):  # a second look-up would count as a second use
                    raise ConfigError(
                        f"{name} cannot be recomputed: it holds a sparse embedding. "
                        "Name only the dense layers in Recompute"
                    )
                chosen[name] = layer
        return chosen

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        if state.compiled:
            raise ConfigError("Recompute cannot run in a compiled model: leave out compile=True")
        with self.applied(state.model):
            yield

    def for_static_graph(self, state: State) -> StandIn:
        return StandIn(recompute=list(self.select(state.model).values()))

    @contextmanager
    def applied(self, model: Layer) -> Iterator[None]:
        """Recompute in `model` for the length of the block, which leaves it as it was."""
        # An error in the second forward pass makes Paddle leave gradients switched off.
        with paddle.set_grad_enabled(paddle.is_grad_enabled()), ExitStack() as stack:
            for layer in self.select(model).values():
                stack.enter_context(patched_forward(layer, _forward))
            yield


def _patterns(layers: Any) -> list[Pattern]:
    patterns = list(layers) if isinstance(layers, (list, tuple, set)) else [layers]
    for pattern in patterns:
        if not isinstance(pattern, (str, type)):
            raise ConfigError(f"Recompute takes layer classes or names, not {pattern!r:.80}")
    return patterns


def _matches(pattern: Pattern, name: str, layer: Layer) -> bool:
    if isinstance(pattern, type):
        return isinstance(layer, pattern)
    return fnmatchcase(name, pattern) or type(layer).__name__ == pattern


def _forward(layer: Layer, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled()):
        return stock(*args, **kwargs)
    return recomputed(layer, stock, args, kwargs)
