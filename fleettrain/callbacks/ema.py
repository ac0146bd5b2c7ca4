"""An exponential moving average of the weights."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.callbacks.base import Callback, StandIn
from fleettrain.compat.reading import numbers
from fleettrain.compat.tensors import assign
from fleettrain.core.state import State
from fleettrain.core.weights import running_statistics, share_weights
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.utils.patching import patched


class EMA(Callback):
    """Evaluates, predicts, saves and exports with averaged weights. The model keeps its own.

    Weights join the average when they first become trainable. Sparse tables are left out.

    Args:
        decay: the share of the average that each update keeps.
        warmup: update n uses a decay of at most (1 + n) / (10 + n), so that a short run is not
            dominated by its random start.
    """

    def __init__(self, decay: float = 0.999, *, warmup: bool = True) -> None:
        if not (isinstance(decay, (int, float)) and 0 <= decay < 1):
            raise ConfigError(f"EMA's decay must be from 0 to below 1, not {decay!r}")
        self.decay, self.warmup = decay, warmup
        self.averages: dict[str, paddle.Tensor] = {}
        self.updates = 0
        self._weights: dict[str, paddle.Tensor] = {}
        self._left_at: list[float] | None = None  # the weights' sums when `fit` ended

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        self._forget_if_replaced()
        # During fit, the rows of sparse tables live outside the model.
        tables = {
            id(p) for layer in sparse_layers(state.model).values() for p in layer.parameters()
        }
        named = state.model.named_parameters()
        weights = {name: weight for name, weight in named if id(weight) not in tables}
        kept = [name for name in self.averages if weights.get(name) is self._weights[name]]
        self.averages = {name: self.averages[name] for name in kept}
        self._weights, self._left_at = weights, None
        try:
            yield
        finally:
            self._left_at = self._left_at or self._sums()

    def on_fit_end(self, state: State) -> None:
        self._left_at = self._sums()  # before another callback, on its way out, sets other weights

    def on_fit_start(self, state: State) -> None:
        """Start here, as a checkpoint may have brought weights but no averages."""
        if not self.averages:
            self.updates = 0
        self._waiting = {n: w for n, w in self._weights.items() if n not in self.averages}
        self._take_up(running_statistics(state.model))

    def on_step_start(self, state: State) -> None:
        self._take_up(())

    def _take_up(self, statistics: Container[str]) -> None:
        for name in [n for n, w in self._waiting.items() if not w.stop_gradient or n in statistics]:
            self.averages[name] = _widened(self._waiting.pop(name)).clone()

    def on_step_end(self, state: State) -> None:
        if state.skipped:
            return
        self.updates += 1
        ceiling = (1 + self.updates) / (10 + self.updates) if self.warmup else 1
        decay = min(self.decay, ceiling)
        with paddle.no_grad():
            for name, average in self.averages.items():
                weight = _widened(self._weights[name])
                average.subtract_(weight).scale_(decay).add_(weight)  # `lerp_` is slower

    @contextmanager
    def around_eval(self, state: State) -> Iterator[None]:
        self._forget_if_replaced()
        weights = {name: self._weights[name] for name in self.averages}
        own = {name: weight.detach().clone() for name, weight in weights.items()}
        try:
            # A hook may use the model again while the averages stand in, which replaces nothing.
            with patched(self, "_left_at", None):
                self._set(self.averages)
                share_weights(state.group, weights)  # running statistics differ between ranks
                yield
        finally:
            self._set(own)

    def _set(self, values: dict[str, paddle.Tensor]) -> None:
        with paddle.no_grad():
            for name, value in values.items():
                self._weights[name].copy_(value.astype(self._weights[name].dtype), True)

    def _forget_if_replaced(self) -> None:
        """Weights that were loaded or set after `fit` must not be hidden by the old averages."""
        if self._left_at is not None and self._left_at != self._sums():
            self.averages, self._weights, self._left_at = {}, {}, None

    def _sums(self) -> list[float]:
        return numbers([_widened(self._weights[name]).sum() for name in self.averages])

    def for_static_graph(self, state: State) -> StandIn:
        return StandIn(needs_weights=True)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self.averages, "updates": self.updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.updates = state_dict["updates"]
        self.averages = {}
        for name in filter(self._weights.__contains__, state_dict["averages"]):
            self.averages[name] = paddle.empty_like(_widened(self._weights[name]))
            assign(self.averages[name], state_dict["averages"][name])


def _widened(weight: paddle.Tensor) -> paddle.Tensor:
    """Steps of a thousandth would vanish in 16 bits."""
    wide = weight.dtype in (paddle.float32, paddle.float64)
    return weight.detach() if wide else weight.detach().astype("float32")
