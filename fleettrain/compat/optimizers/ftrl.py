"""FTRL for dynamic graphs, which Paddle lacks. An optimizer is written with its private methods."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from fleettrain.errors import ConfigError

_STATE = ("squared", "linear")


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), for dense parameters and for tables anywhere.

    From weights of zero and at a constant rate, it is the paper's rule. Any other weight is taken
    as the present solution, so first values, loaded weights and a schedule of rates all hold.

    Args:
        learning_rate: the paper's alpha, or a scheduler.
        parameters: a list of parameters, or of groups, which may set `l1`, `l2` and `beta`.
        l1: a weight is exactly zero while its summed gradient is within this of zero.
        l2: the strength of the quadratic penalty.
        beta: added to the root of the summed squared gradients, to damp the first steps.
        grad_clip: as for Paddle's optimizers.

    Example:
        >>> model = paddle.nn.Linear(4, 2)
        >>> trainer = Trainer(model, FTRL(0.1, model.parameters(), l1=1e-3))
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.05,
        parameters: Sequence[paddle.Tensor] | Sequence[dict[str, Any]] | None = None,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 1e-3,
        grad_clip: Any = None,
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip=grad_clip)
        self._default_dict = {"l1": l1, "l2": l2, "beta": beta}
        groups = [group for group in self._param_groups if isinstance(group, dict)]
        for group in (self._default_dict, *groups):
            for name in self._default_dict:
                if not group.get(name, 0) >= 0:
                    raise ConfigError(f"FTRL's {name} must be zero or more, not {group[name]}.")
        self._multi_precision = True
        self._update_param_group({})

    def step(self) -> None:
        """Update the parameters that have a gradient."""
        super().step()  # being its own tells a static graph that it cannot hold this update

    def _update_param_group(self, group: dict[str, Any]) -> Any:
        self._l1, self._l2, self._beta = (group.get(*pair) for pair in self._default_dict.items())
        return group.get("params")

    def _precise(self, parameter: paddle.Tensor) -> paddle.Tensor:
        is_half = self._is_dtype_fp16_or_bf16(parameter.dtype)
        return self._create_master_weight(parameter) if is_half else parameter

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        for parameter in parameters["params"] if isinstance(parameters, dict) else parameters:
            for name in _STATE:
                self._add_accumulator(name, self._precise(parameter))

    def _append_optimize_op(self, block: Any, pair: Any) -> None:
        """The same sums as a table's, in `sparse/table/rules.py`, which explains them."""
        parameter, g = pair = self._update_param_group(pair) if isinstance(pair, dict) else pair
        w = self._precise(parameter)
        squared, linear = (self._get_accumulator(name, w) for name in _STATE)
        if g.is_selected_rows():
            rows = paddle.to_tensor(g.rows(), "int64").unsqueeze(1)
            values = g._get_tensor_from_selected_rows()
            g = paddle.scatter_nd_add(paddle.zeros_like(parameter), rows, values)
        g, rate = g.astype(w.dtype), self._create_param_lr(pair).astype(w.dtype)
        bound, base = rate * self._l1, rate * self._l2 + self._beta
        total = squared + g * g
        divisor = total.sqrt() + base
        start = paddle.where(w == 0, _within(linear, bound), -w * divisor - w.sign() * bound)
        z = start + rate * g
        moves = paddle.logical_and(g != 0, divisor > 0)
        moved = paddle.where(moves, (_within(z, bound) - z) / divisor, w)
        for tensor, value in (squared, total), (linear, z), (w, moved):
            paddle.assign(value, tensor)
        if w is not parameter:
            paddle.assign(moved.astype(parameter.dtype), parameter)


def _within(values: paddle.Tensor, bound: paddle.Tensor) -> paddle.Tensor:
    return values.maximum(-bound).minimum(bound)
