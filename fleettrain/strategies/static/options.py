"""Which of fleet's options and which callbacks take effect under `Static`. The rest is refused."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import paddle

from fleettrain.errors import ConfigError
from fleettrain.strategies.static.compat import static_graph
from fleettrain.strategies.static.compat.static_strategy import copy_of_strategy, options_set

if TYPE_CHECKING:
    from fleettrain.core.state import State

_CONFLICTS = [
    *(("localsgd", other) for other in ("dgc", "lamb", "lars", "recompute", "gradient_merge")),
    ("amp", "dgc"),
    ("lamb", "lars"),
    ("sync_batch_norm", "gradient_merge"),  # ranks may have unequal numbers of passes
]
_ANYWHERE = {"gradient_merge", "find_unused_parameters"}
_WITH_FLEET = {
    *("recompute", "lamb", "lars", "localsgd"),
    *("fuse_all_reduce_ops", "fuse_grad_size_in_num"),
}
_WITH_FLEET_ON_A_GPU = {
    *("amp", "sync_batch_norm", "build_strategy", "calc_comm_same_stream", "sync_nccl_allreduce"),
    *("cudnn_exhaustive_search", "cudnn_batchnorm_spatial_persistent", "conv_workspace_size_limit"),
}
SERVER_OPTIONS = {"a_sync", "a_sync_configs"}
_INSTEAD = {
    "amp": "the AMP callback with the default strategy",
    "recompute": "the Recompute callback with the default strategy",
    "lamb": "optimizer=paddle.optimizer.Lamb(...)",
    "lars": "Static on Paddle 2.6, or optimizer=paddle.optimizer.Lamb(...)",
    "localsgd": "DataParallel(local_sgd_steps=k)",
    "adaptive_localsgd": "DataParallel(local_sgd_steps=k)",
    "dgc": "DataParallel(local_sgd_steps=k) or accumulate= to send less",
    "sharding": "DataParallel(shard_optimizer=True)",
    "sync_batch_norm": "DataParallel(sync_batch_norm=True) on GPUs",
    "nccl_comm_num": "NCCL's own NCCL_MIN_NCHANNELS variable on GPUs",
    "use_hierarchical_allreduce": "NCCL's own NCCL_ALGO=Tree on GPUs",
    "a_sync_configs": "a launch with servers, or ParameterServer(mode='async')",
}
#: The optimizers that an option works on, and whether it keeps their weight decay.
_OPTIMIZERS = {
    "lamb": (("Adam",), False),
    "lars": (("Momentum",), False),
    "localsgd": (("SGD", "Momentum"), True),
}
_HOOKS_INSIDE = ("around_forward", "on_backward_start", "on_gradients")


def built_in(state: State, name: str) -> Any:
    """The run's callback of this built-in class, or None."""
    found = (c for c in state.callbacks if name in [kind.__name__ for kind in type(c).__mro__])
    return next(found, None)


def check_run(state: State) -> None:
    """Refuse a device, an optimizer or a callback that needs the dynamic graph."""
    # Where a device lacks a kernel, a program updates a copy on the CPU and the weights stay put.
    if state.device.partition(":")[0] not in ("cpu", "gpu"):
        raise ConfigError(f"Static runs on the CPU and on GPUs, not on {state.device}")
    if what := static_graph.unsupported_in(state.optimizer):
        raise ConfigError(f"Static cannot run an optimizer with {what}. Use the default strategy.")
    for callback in state.callbacks:
        for hook in _HOOKS_INSIDE:
            if not getattr(callback, hook).__module__.startswith("fleettrain.callbacks."):
                raise ConfigError(
                    f"{type(callback).__name__}.{hook} cannot run under Static, where the passes "
                    "and their gradients are inside the graph. Use the default strategy."
                )


def refuse(option: str, reason: str) -> ConfigError:
    advice = f"Use {_INSTEAD[option]}." if option in _INSTEAD else "Leave it out."
    return ConfigError(f"Static would ignore {option}: {reason}. {advice}")


def check_options(asked: set[str], device: str) -> None:
    """Refuse options that conflict, or that this Paddle would ignore on `device`."""
    for first, second in _CONFLICTS:
        if {first, second} <= asked:
            raise ConfigError(
                f"fleet cannot combine {first} with {second}, and would drop one of them. Choose "
                f"one, or for {first} use {_INSTEAD[first]}."
            )
    for option in sorted(asked - _ANYWHERE):
        if option == "dgc":
            raise refuse(option, "Paddle 2.6 and later never send the gradients that it compresses")
        if option not in _WITH_FLEET | _WITH_FLEET_ON_A_GPU:
            raise refuse(option, "it has no effect on a data-parallel static graph")
        if static_graph.PIR:
            raise refuse(
                option, f"fleet's static optimizers do not run on Paddle {paddle.__version__}"
            )
        if option in _WITH_FLEET_ON_A_GPU and not device.startswith("gpu"):
            raise refuse(option, f"it needs a GPU, and this run is on {device}")


def resolve(given: Any, state: State) -> Any:
    """The `DistributedStrategy` to hand to fleet, with the callbacks and `accumulate` in it."""
    asked = options_set(given)
    if state.world_size == 1 or not (given and given.a_sync):
        asked -= SERVER_OPTIONS  # a script for servers also runs as one process
    # On the CPU, AMP says by itself that it leaves the run in float32.
    amp = built_in(state, "AMP") if state.device != "cpu" else None
    recompute = built_in(state, "Recompute")
    mapped = {"amp": amp, "recompute": recompute, "gradient_merge": state.accumulate > 1}
    asked |= {option for option, used in mapped.items() if used}
    check_options(asked, state.device)
    for option in sorted(asked & _OPTIMIZERS.keys()):
        _check_optimizer(option, state.optimizer)
    if static_graph.PIR:
        return None

    strategy = copy_of_strategy(given)
    strategy.gradient_merge = state.accumulate > 1
    if strategy.gradient_merge:  # the passes are weighted by their rows, so they are only added
        strategy.gradient_merge_configs = {"k_steps": state.accumulate, "avg": False}
    strategy.localsgd = strategy.localsgd and state.world_size > 1
    # Otherwise fleet also averages the gradients in every step, and local SGD is plain SGD.
    strategy.without_graph_optimization = not strategy.localsgd
    if strategy.localsgd and strategy.localsgd_configs["k_steps"] < 1:
        raise ConfigError("localsgd_configs needs k_steps of 1 or more")
    strategy.recompute = "recompute" in asked
    if strategy.recompute and not (recompute or strategy.recompute_configs["checkpoints"]):
        raise ConfigError("recompute has no checkpoints. Name layers with Recompute([...]).")
    if amp:
        _add_amp(strategy, amp)
    if strategy.amp and (
        strategy.amp_configs["use_pure_fp16"] or strategy.amp_configs["use_pure_bf16"]
    ):
        raise refuse("amp", "it keeps the weights in float32, so it runs only O1 in float16")
    return strategy


def _check_optimizer(option: str, optimizer: Any) -> None:
    (kinds, keeps_decay), kind = _OPTIMIZERS[option], type(optimizer).__name__
    if kind not in kinds:
        raise ConfigError(f"fleet's {option} needs {' or '.join(kinds)}, and would ignore {kind}")
    if not keeps_decay and static_graph.has_weight_decay(optimizer):
        raise ConfigError(
            f"fleet's {option} replaces {kind} and its weight_decay. "
            f"Set {option}_weight_decay in {option}_configs instead."
        )


def _add_amp(strategy: Any, amp: Any) -> None:
    strategy.amp = True
    strategy.amp_configs = {
        "use_pure_fp16": amp.level == "O2",
        "use_pure_bf16": amp.dtype == "bfloat16",
        "custom_white_list": sorted(amp.white_list),
        "custom_black_list": sorted(amp.black_list),
        "incr_every_n_steps": amp.growth_interval,
        "decr_every_n_nan_or_inf": 1,
        "incr_ratio": 2.0,
        "decr_ratio": 0.5,
    }
