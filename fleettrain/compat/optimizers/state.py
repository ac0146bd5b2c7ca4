"""An optimizer's parameters and state, keyed by the model's own parameter paths.

Paddle keys that state by generated names, which shift whenever a model or an optimizer is built
again, and its `state_dict` is empty on 2.6 between a load and the first step.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import LBFGS, Optimizer
from paddle.optimizer.lr import LRScheduler

from fleettrain.compat.tensors import assign, to_numpy, view
from fleettrain.errors import CheckpointError
from fleettrain.utils import tree
from fleettrain.utils.patching import patched

# CosineAnnealingWarmRestarts leaves these out of its state_dict.
RESTART_COUNTERS = ("T_cur", "T_i")
# How the attributes begin in which an optimizer keeps what it has learned.
_STATE = ("_accumulators", "_master_weights", "_already_create")


def parameters_of(optimizer: Optimizer) -> list[paddle.Tensor]:
    groups = optimizer._parameter_list
    return [p for item in groups for p in (item["params"] if isinstance(item, dict) else [item])]


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that a wrapper such as LookAhead runs."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def scheduler_of(optimizer: Optimizer) -> LRScheduler | None:
    rate = innermost(optimizer)._learning_rate
    return rate if isinstance(rate, LRScheduler) else None


@contextmanager
def before_updates(check: Callable[[Optimizer], None]) -> Iterator[None]:
    """Call `check` with any optimizer that is about to step within the block."""

    def checked(stock: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            check(self)
            return stock(self, *args, **kwargs)

        return method

    with (
        patched(Optimizer, "_apply_optimize", checked(Optimizer._apply_optimize)),
        patched(LBFGS, "step", checked(LBFGS.step)),
    ):
        yield


def take_parameters(optimizer: Optimizer, fresh: Optimizer) -> None:
    """Make `optimizer` the same as `fresh`, but with its own state and its own learning rate."""
    if optimizer is not innermost(optimizer):
        take_parameters(optimizer.inner_optimizer, fresh.inner_optimizer)
    kept = (*_STATE, "_learning_rate", "inner_")
    vars(optimizer).update({k: v for k, v in vars(fresh).items() if not k.startswith(kept)})


def fresh_copy(optimizer: Optimizer) -> Optimizer:
    """An optimizer with the same parameters and settings, but no state and a constant rate."""
    inner = innermost(optimizer)
    fresh = copy.copy(inner)
    for name, value in vars(inner).items():
        if name.startswith((*_STATE, "_learning_rate_map", "state")):
            vars(fresh)[name] = (
                defaultdict(dict) if isinstance(value, defaultdict) else type(value)()
            )
    fresh._learning_rate, fresh._use_multi_tensor = inner.get_lr(), False
    return fresh


def create_state(optimizer: Optimizer, parameters: Any) -> None:
    """Create what `optimizer` keeps for some parameters, or a group, as its first step would."""
    optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
    optimizer._create_accumulators(paddle.base.default_main_program().global_block(), parameters)


def _slots(optimizer: Optimizer, parameter: paddle.Tensor) -> dict[str, paddle.Tensor]:
    """The tensors that `optimizer` keeps for `parameter`."""
    master = optimizer._master_weights.get(parameter.name)
    owner = parameter.name if master is None else master.name
    prefix = f"{optimizer._name}_"
    slots = {
        name.removeprefix(prefix): owners[owner]
        for name, owners in optimizer._accumulators.items()
        if owner in owners
    }
    return slots if master is None else {**slots, "master": master}


def optimizer_state(optimizer: Optimizer, model: paddle.nn.Layer) -> dict[str, Any]:
    """All that the next update depends on, for reading at once: its arrays may be views."""
    slots = {path: _slots(optimizer, p) for path, p in model.named_parameters()}
    state: dict[str, Any] = {
        "type": type(optimizer).__name__,
        "slots": tree.map_leaves(view, {path: s for path, s in slots.items() if s}),
        "learning_rate": optimizer.get_lr(),
    }
    if scheduler := scheduler_of(optimizer):
        state["scheduler"] = scheduler.state_dict()
        state["restarts"] = {k: v for k, v in vars(scheduler).items() if k in RESTART_COUNTERS}
    if isinstance(optimizer, LBFGS):
        state["search"] = tree.map_leaves(
            lambda v: to_numpy(v) if isinstance(v, paddle.Tensor) else v, dict(optimizer.state)
        )
    if hasattr(optimizer, "inner_optimizer"):  # LookAhead
        state["inner"] = optimizer_state(optimizer.inner_optimizer, model)
        counter = optimizer._global_step_var
        state["counter"] = None if counter is None else to_numpy(counter)
    return state


def joined_state(states: list[dict[str, Any]]) -> dict[str, Any]:
    """The states of a run's optimizers as one. That of a single optimizer stays as it is."""
    types = " and ".join(state["type"] for state in states)
    return states[0] if len(states) == 1 else {"type": types, "optimizers": states}


def split_state(state: dict[str, Any], optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    """Undo `joined_state`, for a run with these `optimizers`."""
    _check_type(state, " and ".join(type(optimizer).__name__ for optimizer in optimizers))
    return state.get("optimizers", [state])


def _check_type(state: dict[str, Any], own: str) -> None:
    if state["type"] != own:
        raise CheckpointError(
            f"the checkpoint was trained with {state['type']}, but this run uses {own}. Use the "
            "same optimizer, or another checkpoint folder."
        )


def load_optimizer_state(optimizer: Optimizer, model: paddle.nn.Layer, state: Any) -> None:
    """Take back an `optimizer_state`, apart from the learning rate: see `rate.py`."""
    _check_type(state, type(optimizer).__name__)
    owned = {id(p) for p in parameters_of(optimizer)}
    for path, parameter in model.named_parameters():
        if path in state["slots"] and id(parameter) in owned:
            create_state(optimizer, [parameter])
            for name, slot in _slots(optimizer, parameter).items():
                if name in state["slots"][path]:
                    assign(slot, state["slots"][path][name].reshape(slot.shape))

    if "search" in state:
        optimizer.state.update(
            tree.map_leaves(
                lambda v: paddle.to_tensor(v) if isinstance(v, np.ndarray) else v, state["search"]
            )
        )
    if "inner" in state:
        load_optimizer_state(optimizer.inner_optimizer, model, state["inner"])
        if state["counter"] is not None:
            optimizer._global_step_var = paddle.to_tensor(state["counter"])
