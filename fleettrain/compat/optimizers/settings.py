"""Reading and borrowing an optimizer. Paddle has no public way to ask what it would do."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from paddle import optimizer as optimizers
from paddle.optimizer import Optimizer
from paddle.regularizer import L1Decay

from fleettrain.compat.optimizers.ftrl import FTRL
from fleettrain.compat.optimizers.state import create_state


def parameter_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's `params`, `grad_clip` and settings. A plain list of parameters is one group."""
    groups = optimizer._param_groups
    if groups and isinstance(groups[0], dict):
        defaults = {**optimizer._default_dict, "grad_clip": optimizer._grad_clip}
        return [{**defaults, **group} for group in groups]
    names = (*optimizer._default_dict, "grad_clip")
    current = {
        name: getattr(optimizer, f"_{name}") for name in names if f"_{name}" in vars(optimizer)
    }
    return [{**optimizer._default_dict, **current, "params": groups}]


def learning_rate_factor(optimizer: Optimizer, parameter: paddle.Tensor) -> float:
    ratio = getattr(optimizer, "_lr_ratio", None)
    return parameter.optimize_attr["learning_rate"] * (ratio(parameter) if ratio else 1.0)


def rule_settings(
    optimizer: Optimizer, group: dict[str, Any], parameter: paddle.Tensor
) -> dict[str, Any] | None:
    """The fields of a table's `Rule`, apart from clipping. None for another optimizer."""
    kind = type(optimizer)  # a subclass may step in its own way
    fields: dict[str, Any] = {}
    if kind is optimizers.Momentum:
        fields["l2"] = group["regularization_coeff"]
    penalty = parameter.regularizer or optimizer.regularization
    if penalty is not None:
        fields = {"l1" if isinstance(penalty, L1Decay) else "l2": penalty._coeff}

    if kind is optimizers.SGD:
        name = "sgd"
    elif kind is optimizers.Momentum:
        name = "nesterov" if group["use_nesterov"] else "momentum"
        # The CPU kernel ignores rescale_grad.
        scale = 1.0 if parameter.place.is_cpu_place() else group["rescale_grad"]
        fields.update(beta1=group["momentum"], scale=scale)
        fields["l1"] = fields.get("l1", 0.0) * fields["scale"]
    elif kind is optimizers.Adagrad:
        name = "adagrad"
        fields.update(epsilon=group["epsilon"], initial=group["initial_accumulator_value"])
    elif kind in (optimizers.Adam, optimizers.AdamW):
        name = "amsgrad" if getattr(optimizer, "_amsgrad", False) else "adam"
        fields.update({key: group[key] for key in ("beta1", "beta2", "epsilon")})
        if kind is optimizers.AdamW:
            chosen = optimizer._apply_decay_param_fun
            fields["decay"] = group["weight_decay"] if not chosen or chosen(parameter.name) else 0
    elif kind is FTRL:
        name = "ftrl"
        fields.update(epsilon=group["beta"], lasso=group["l1"], ridge=group["l2"])
    else:
        return None
    fields["lr"] = optimizer.get_lr() * learning_rate_factor(optimizer, parameter)
    return {"kind": name, **{key: float(value) for key, value in fields.items()}}


class RowOptimizer:
    """Runs any optimizer on some rows of a table, as if they were a whole parameter."""

    def __init__(
        self, optimizer: Optimizer, group: dict[str, Any], handle: paddle.Tensor, dim: int
    ) -> None:
        self._optimizer, self._dim = optimizer, dim
        zero = paddle.nn.initializer.Constant(0)
        self._rows = rows = paddle.create_parameter([2, dim], "float32", default_initializer=zero)
        rows.optimize_attr, rows.regularizer = handle.optimize_attr, handle.regularizer
        grouped = isinstance(optimizer._param_groups[0], dict)
        groups = [{**group, "params": [rows], "grad_clip": None}] if grouped else [rows]
        self._own: dict[str, Any] = {
            "_parameter_list": groups,
            "_param_groups": groups,
            "_grad_clip": None,
            "_use_multi_tensor": False,
            "_accumulators": defaultdict(dict),
            "_accumulators_holder": {},
            "_auxiliary_vars": {},
            "_already_create_accumulator": set(),
            "_already_create_accumulater": set(),  # as Paddle 2.6 spells it
        }
        stand_in = self._stand_in()
        create_state(stand_in, groups[0] if grouped else [rows])
        made = {
            name: by_parameter[rows.name] for name, by_parameter in stand_in._accumulators.items()
        }
        self._per_row = {n: t for n, t in sorted(made.items()) if list(t.shape) == [2, dim]}
        #: What the optimizer keeps for the table as a whole, such as the powers of its betas.
        self.shared = {name: tensor for name, tensor in made.items() if name not in self._per_row}
        self.names = tuple(self._per_row)
        #: The state of a new row.
        self.initial = self._state(1)

    def step(self, weights: np.ndarray, state: np.ndarray, grads: np.ndarray) -> None:
        """Update `weights` and `state` in place."""
        parts = (state[:, i * self._dim : (i + 1) * self._dim] for i in range(len(self.names)))
        for tensor, value in zip(
            (self._rows, *self._per_row.values()), (weights, *parts), strict=True
        ):
            loaded = paddle.to_tensor(value.copy())  # which must outlive its get_tensor()
            tensor.get_tensor()._share_data_with(loaded.get_tensor())
        with paddle.enable_grad():
            (self._rows * paddle.to_tensor(grads)).sum().backward()
        self._stand_in().step()
        self._rows.clear_gradient(False)
        weights[:], state[:] = self._rows.numpy(), self._state(len(weights))

    def _state(self, rows: int) -> np.ndarray:
        parts = [tensor.numpy()[:rows] for tensor in self._per_row.values()]
        return np.concatenate([np.empty((rows, 0), np.float32), *parts], 1)

    def _stand_in(self) -> Optimizer:
        # A new copy each time, so that it follows the original's learning rate.
        stand_in = copy.copy(self._optimizer)
        vars(stand_in).update(self._own)
        return stand_in
