"""Which of fleet's options and which callbacks take effect under `Static`. The rest is refused."""

from typing import Any

import paddle

from fleettrain.callbacks.base import StandIn
from fleettrain.callbacks.hooks import invoke
from fleettrain.core.state import State
from fleettrain.errors import ConfigError
from fleettrain.strategies.engine import Context
from fleettrain.strategies.static.compat import programs
from fleettrain.strategies.static.compat.programs import PIR
from fleettrain.strategies.static.compat.strategy import copy_of_strategy, options_set

_CONFLICTS = [
    *(("localsgd", other) for other in ("dgc", "lamb", "lars", "recompute", "gradient_merge")),
    ("amp", "dgc"),
    ("lamb", "lars"),
    ("sync_batch_norm", "gradient_merge"),  # ranks may have unequal numbers of batches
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


def stand_ins(state: State) -> list[StandIn]:
    """What each callback wants of the graph."""
    callbacks: list[Any] = state.callbacks
    return [invoke(callback, "for_static_graph", state) for callback in callbacks]


def _depth(callback: object, method: str) -> int:
    """How far up from `callback` itself a method is defined."""
    return [method in vars(owner) for owner in (callback, *type(callback).__mro__)].index(True)


def check_optimizers(context: Context) -> None:
    """A graph has the update of one optimizer."""
    if len(context.state.optimizers) > 1 or context.objective.turns:
        raise ConfigError(
            "Static builds one graph, for one optimizer, so it takes neither several nor a "
            "training_step with an optimizer_index. Use the default strategy."
        )


def check_run(state: State) -> None:
    """Refuse a device, an optimizer or a callback that needs the dynamic graph."""
    # Where a device lacks a kernel, a program updates a copy on the CPU and the weights stay put.
    if state.device.partition(":")[0] not in ("cpu", "gpu"):
        raise ConfigError(
            f"Static runs on the CPU and on GPUs, not on {state.device}. Use the default strategy"
        )
    if what := programs.unsupported_in(state.optimizer):
        raise ConfigError(f"Static cannot run an optimizer with {what}. Use the default strategy.")
    for callback in state.callbacks:
        for hook in _HOOKS_INSIDE:
            if _depth(callback, hook) < _depth(callback, "for_static_graph"):
                raise ConfigError(
                    f"{type(callback).__name__}.{hook} cannot run under Static, where the model "
                    "and its gradients are inside the graph. Use the default strategy, or say in "
                    "for_static_graph what stands in for the hook."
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
        if PIR:
            raise refuse(
                option, f"fleet's static optimizers do not run on Paddle {paddle.__version__}"
            )
        if option in _WITH_FLEET_ON_A_GPU and not device.startswith("gpu"):
            raise refuse(option, f"it needs a GPU, and this run is on {device}")


def resolve(given: Any, context: Context) -> Any:
    """The `DistributedStrategy` to hand to fleet, with the callbacks and `accumulate` in it."""
    state, asked = context.state, options_set(given)
    if state.world_size == 1 or not (given and given.a_sync):
        asked -= SERVER_OPTIONS  # a script for servers also runs as one process
    wishes = stand_ins(state)
    amp = next((wish.amp for wish in wishes if wish.amp), None)
    recompute = any(wish.recompute for wish in wishes)
    mapped = {"amp": amp, "recompute": recompute, "gradient_merge": context.accumulate > 1}
    asked |= {option for option, used in mapped.items() if used}
    check_options(asked, state.device)
    for option in sorted(asked & _OPTIMIZERS.keys()):
        _check_optimizer(option, state.optimizer)
    if PIR:
        return None

    strategy = copy_of_strategy(given)
    strategy.gradient_merge = context.accumulate > 1
    if strategy.gradient_merge:  # micro-batches are weighted already, so they are only added
        strategy.gradient_merge_configs = {"k_steps": context.accumulate, "avg": False}
    strategy.localsgd = strategy.localsgd and state.world_size > 1
    # Otherwise fleet also averages the gradients in every step, and local SGD is plain SGD.
    strategy.without_graph_optimization = not strategy.localsgd
    if strategy.localsgd and strategy.localsgd_configs["k_steps"] < 1:
        raise ConfigError("localsgd_configs needs k_steps of 1 or more")
    strategy.recompute = "recompute" in asked
    if strategy.recompute and not (recompute or strategy.recompute_configs["checkpoints"]):
        raise ConfigError("recompute has no checkpoints. Name layers with Recompute([...]).")
    if amp:
        strategy.amp, strategy.amp_configs = True, dict(amp)
    if strategy.amp and (
        strategy.amp_configs["use_pure_fp16"] or strategy.amp_configs["use_pure_bf16"]
    ):
        raise refuse("amp", "it keeps the weights in float32, so it runs only O1 in float16")
    return strategy


def _check_optimizer(option: str, optimizer: Any) -> None:
    (kinds, keeps_decay), kind = _OPTIMIZERS[option], type(optimizer).__name__
    if kind not in kinds:
        raise ConfigError(
            f"fleet's {option} needs {' or '.join(kinds)}, and would ignore {kind}. "
            f"Use such an optimizer, or turn {option} off"
        )
    if not keeps_decay and programs.has_weight_decay(optimizer):
        raise ConfigError(
            f"fleet's {option} replaces {kind} and its weight_decay. "
            f"Set {option}_weight_decay in {option}_configs instead."
        )
