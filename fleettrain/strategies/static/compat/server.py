"""Paddle's own parameter server, as release 2.6 has it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, static
from paddle.base.dygraph import base as dygraph
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.common import is_optimizer_op
from paddle.distributed.ps.utils.public import get_the_one_recv_context
from paddle.optimizer import Optimizer

from fleettrain.compat.tensors import wrap
from fleettrain.strategies.static.compat import meta_optimizers, programs
from fleettrain.strategies.static.compat.programs import Memory, Runner
from fleettrain.strategies.static.compat.strategy import quiet

# By default a worker holds its gradients back until it has a dozen, and sends their sum as one
# update. Naming any flag drops the four that Paddle sets itself, so they are repeated.
_WORKER_FLAGS = (
    "-pserver_push_dense_merge_limit=0 -pserver_push_sparse_merge_limit=1 "
    "-max_body_size=314217728 -bthread_concurrency=40 "
    "-socket_max_unwritten_bytes=2048000000 -max_connection_pool_size=1950"
)
_SENDING = ("send", "distributed_push_sparse")
_ROWS = paddle.base.core.VarDesc.VarType.SELECTED_ROWS


@contextmanager
def _in_fleet() -> Iterator[None]:
    with programs.static_mode(), quiet(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about defaults, and about a gloo group of its own
        yield


def join(is_server: bool, index: int, workers: int, servers: Sequence[str], strategy: Any) -> None:
    role = fleet.UserDefinedRoleMaker(
        current_id=index,
        role=fleet.Role.SERVER if is_server else fleet.Role.WORKER,
        worker_num=workers,
        worker_endpoints=[f"127.0.0.1:{rank + 1}" for rank in range(workers)],  # only counted
        server_endpoints=list(servers),
    )
    with _in_fleet():
        fleet.init(role, strategy=strategy)


def add_table(strategy: Any, name: str, servers: int) -> None:
    """By default a table has 1,000 parts, and every look-up starts a task for each."""
    strategy.strategy.downpour_table_param.add(table_name=name, shard_num=4 * servers)


def look_up(name: str, keys: Any, dim: int, init_scale: float) -> Any:
    """The rows of a table on the servers. Its gradient is right only for one key in each row."""
    first = paddle.nn.initializer.Uniform(-init_scale, init_scale)
    with dygraph._to_static_mode_guard_(False):
        return static.nn.sparse_embedding(
            keys.reshape([-1, 1]), [1, dim], param_attr=paddle.ParamAttr(name, initializer=first)
        )


def constant(values: np.ndarray) -> Any:
    """Exact 64-bit integers in the graph. Paddle passes a constant through 32 bits."""
    words = np.ascontiguousarray(values, np.int64).view(np.uint16).reshape(-1, 4).astype(np.int32)
    result = paddle.zeros([len(words)], "int64")
    for column in (3, 2, 1, 0):
        result = result * paddle.full([1], 1 << 16, "int64") + paddle.assign(
            words[:, column]
        ).astype("int64")
    return result


def minimize(
    loss: Any, optimizer: Optimizer, pairs: Sequence[tuple[Tensor, Any]], strategy: Any
) -> Any:
    """Let fleet complete the default programs, and return the worker's."""
    meta_optimizers.declare(pairs)
    copy = programs.static_optimizer(optimizer, pairs)
    block = loss.block
    tables = [p for p in block.all_parameters() if p.type == _ROWS]
    with _in_fleet():
        fleet.distributed_optimizer(copy, strategy).minimize(
            loss, static.default_startup_program(), [*(v for _, v in pairs), *tables]
        )
    return block.program


def cut(program: Any) -> tuple[Any, Any, dict[str, bool]]:
    """Cut before anything is sent or updated: both halves, and which gradients are sparse."""
    block = program.global_block()
    first = next(i for i, op in enumerate(block.ops) if op.type in _SENDING or is_optimizer_op(op))
    backward, update, shared = meta_optimizers.cut(program, first)
    return backward, update, {n: block.var(n).type == _ROWS for n in shared if "@GRAD" in n}


def reader(program: Any, table: str, memory: Memory) -> Callable[[np.ndarray], np.ndarray]:
    """A function from keys to their rows, made from the look-up in a worker's `program`."""
    ops = program.global_block().ops
    found = next(op for op in ops if "W" in op.input_names and op.input("W") == [table])
    main = programs.new_program()
    with programs.building(main, programs.new_program()):
        block, keys = main.global_block(), static.data("keys", [None, 1], "int64")
        weight = block._clone_variable(program.global_block().var(table))
        rows = block.create_var(dtype="float32")
        inputs, outputs = {"Ids": [keys], "W": weight}, {"Outputs": [rows]}
        block.append_op(type=found.type, inputs=inputs, outputs=outputs, attrs=found.all_attrs())
    # No look-up reads the local table, but each checks its shape.
    local = memory.scope.var(table).get_selected_rows()
    local.set_height(1)
    local.get_tensor().set(np.zeros(weight.shape, np.float32), memory.place)
    run = Runner(main, memory, [rows])
    return lambda keys: run({"keys": wrap(keys[:, None])})[0]


def serve() -> None:
    """Returns once a worker has stopped the servers."""
    with _in_fleet():
        fleet.init_server()
        fleet.run_server()


class Worker:
    """The connection to the servers. The first worker gives them the dense weights in `memory`."""

    def __init__(self, memory: Memory) -> None:
        self._runtime = runtime = fleet.fleet._runtime_handle
        runtime.ps_desc_builder.ps_desc.init_gflags = _WORKER_FLAGS
        with _in_fleet(), static.scope_guard(memory.scope):
            fleet.init_worker()
            self._dense = get_the_one_recv_context(runtime.context)

    def pull_dense(self) -> None:
        """Only `train_from_dataset` does this by itself. Without it the weights never change."""
        runtime = self._runtime
        runtime._pull_all_dense(runtime.scopes, runtime._send_ctx, self._dense)

    def flush(self) -> None:
        self._runtime._worker.client_flush()

    def stop(self, barrier: Any, last: bool) -> None:
        """`stop_worker` leaves the servers running, and closes the only way to stop them."""
        if communicator := getattr(self._runtime, "_communicator", None):
            communicator.stop()
        barrier()
        if last:
            self._runtime._worker.stop_server()
        with _in_fleet():
            fleet.stop_worker()
