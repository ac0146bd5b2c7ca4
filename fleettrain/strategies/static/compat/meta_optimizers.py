"""The training program on Paddle 2.6, from fleet's static optimizers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, static
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.common import CollectiveHelper, is_backward_op
from paddle.framework.ir import apply_build_strategy
from paddle.optimizer import Optimizer

from fleettrain.errors import ConfigError
from fleettrain.strategies.static.compat import programs
from fleettrain.strategies.static.compat.programs import Halves, Memory
from fleettrain.strategies.static.compat.strategy import quiet
from fleettrain.utils.patching import patched

LOSS_SCALE = "loss_scaling_0"
_META_OPTIMIZERS = {
    "amp": "AMPOptimizer",
    "recompute": "RecomputeOptimizer",
    "gradient_merge": "GradientMergeOptimizer",
    "lamb": "LambOptimizer",
    "lars": "LarsOptimizer",
    "localsgd": "LocalSGDOptimizer",
}
_nccl_started = False


def declare(pairs: Sequence[tuple[Tensor, Any]]) -> None:
    """Fleet expects the start-up program to create the parameters. These values are not used."""
    block = static.default_startup_program().global_block()
    for parameter, _ in pairs:
        declared = block.create_parameter(
            name=parameter.name, shape=parameter.shape, dtype=parameter.dtype
        )
        paddle.nn.initializer.Constant(0)(declared, block)


def minimize(
    loss: Any,
    optimizer: Optimizer,
    pairs: Sequence[tuple[Tensor, Any]],
    strategy: Any,
    rank: int,
    ranks: int,
    on_cpu: bool,
) -> Halves:
    """Let fleet complete the default programs, and cut the main one in two."""
    global _nccl_started
    main, startup = static.default_main_program(), static.default_startup_program()
    declare(pairs)
    # The ranks meet in the job's store, so these addresses only tell fleet how many there are.
    names = [f"127.0.0.1:{index + 1}" for index in range(ranks)]
    role = fleet.UserDefinedRoleMaker(is_collective=True, current_id=rank, worker_endpoints=names)
    start_nccl = ranks > 1 and not on_cpu and not _nccl_started
    with quiet(), _communicator(start_nccl):
        fleet.init(role, is_collective=True, strategy=strategy)
        distributed = fleet.distributed_optimizer(programs.static_optimizer(optimizer, pairs))
        distributed.minimize(loss, startup)
    _nccl_started |= start_nccl

    # Of options that do not go together, fleet keeps some and drops the rest without a word.
    asked = [option for option in _META_OPTIMIZERS if getattr(strategy, option)]
    if any(
        _META_OPTIMIZERS[option] not in distributed._get_applied_meta_list() for option in asked
    ):
        raise ConfigError(f"fleet cannot apply {' and '.join(asked)} together; drop one of them")

    if strategy.sync_batch_norm:  # fleet has the switch, but never runs the pass
        passes = static.BuildStrategy()
        passes.sync_batch_norm, passes.enable_inplace = True, False
        apply_build_strategy(main, startup, passes, {"use_cuda": True})
    if not start_nccl:
        _remove(startup, lambda op: op.type.startswith("c_"))
    for op in (op for program in (main, startup) for block in program.blocks for op in block.ops):
        if op.has_attr("ring_id"):
            op._set_attr("ring_id", 0)  # local SGD also uses ring 1, the number of our gloo group
        # The pass above also takes layers in eval mode, and its gradient assumes batch statistics.
        if op.type.startswith("sync_batch_norm") and (
            op.attr("is_test") or op.attr("use_global_stats")
        ):
            op.desc.set_type(op.type.removeprefix("sync_"))
        if op.type in ("batch_norm", "sync_batch_norm") and is_backward_op(op):
            op._set_attr("momentum", 1.0)  # a recomputed pass must not count in the statistics
    # Recomputed dropout takes its seed from the system, so the run could not be repeated.
    seeds = [op.output("Out")[0] for op in main.global_block().ops if op.type == "seed"]
    _remove(main, lambda op: op.type == "seed")
    for name in seeds:
        main.global_block().var(name).persistable = True
    if on_cpu:
        _move_to_gloo(main)
    ops = main.global_block().ops
    last = max(i for i, op in enumerate(ops) if is_backward_op(op) or op.type == "depend")
    backward, update, carried = cut(main, last + 1)
    parameters = {parameter.name: parameter for parameter, _ in pairs}
    gradients = {
        name: parameters[name.partition("@GRAD")[0].removesuffix(".cast_fp16")]
        for name in carried
        if "@GRAD" in name
    }
    return Halves(backward, update, gradients, seeds)


@contextmanager
def _communicator(start: bool) -> Iterator[None]:
    """NCCL starts once in a process. On the CPU there is none, and a CPU wheel would raise."""
    stock = CollectiveHelper._init_communicator

    def init(self: Any, *arguments: Any) -> None:
        if start and arguments[4] == 0:  # the ring
            stock(self, *arguments)

    with patched(CollectiveHelper, "_init_communicator", init):
        yield


def _remove(program: Any, unwanted: Any) -> None:
    for block in program.blocks:
        for index in reversed([index for index, op in enumerate(block.ops) if unwanted(op)]):
            block._remove_op(index, sync=False)


def _move_to_gloo(program: Any) -> None:
    """Fleet's operations wait for GPU streams, and do not use the group that the job started."""
    _remove(program, lambda op: op.type.startswith("c_sync_"))
    for op in (op.desc for block in program.blocks for op in block.ops):
        if op.type() == "c_allreduce_sum":
            op.set_type("all_reduce")
            op.set_input("x", op.input("X"))
            op.set_output("out", op.output("Out"))
            op.remove_input("X")
            op.remove_output("Out")
            op._set_attr("reduce_type", 0)  # a sum


def cut(program: Any, index: int) -> tuple[Any, Any, list[str]]:
    """The operations before `index`, those from there on, and the variables that they share."""
    block = program.global_block()
    written = {name for op in block.ops[:index] for name in op.output_arg_names}
    # Outputs count too, as the operation that pushes sparse gradients lists them there.
    later = (name for op in block.ops[index:] for name in op.input_arg_names + op.output_arg_names)
    carried = written.intersection(later)
    for name in carried:
        block.var(name).persistable = True
    first, second = program.clone(), program.clone()
    for half, begin, end in [(first, index, len(block.ops)), (second, 0, index)]:
        half.desc.block(0)._remove_op(begin, end)
        del half.global_block().ops[begin:end]
    return first, second, sorted(carried)


def set_counters(memory: Memory, strategy: Any, step: int) -> None:
    """Before update number `step`, from 1. Fleet's own count of runs is lost on a resume."""
    if strategy.gradient_merge:
        memory.put("gradient_merge_cond", [True])
    if strategy.localsgd:
        begin, every = (strategy.localsgd_configs[key] for key in ("begin_step", "k_steps"))
        memory.put("@STEP_COUNTER@", np.array([step], np.int64))
        memory.put("last_step", np.array([step - 1 - (step - 1 - begin) % every], np.int64))
