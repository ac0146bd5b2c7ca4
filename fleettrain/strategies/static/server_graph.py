"""The programs of a job on Paddle's own parameter server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.optimizers.state import parameters_of
from fleettrain.compat.tensors import all_finite
from fleettrain.core.loss import StepOutput
from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.detect import TableLayer, sparse_layers
from fleettrain.strategies.engine import Context
from fleettrain.strategies.static.compat import programs, server
from fleettrain.strategies.static.compat.programs import Memory, Runner
from fleettrain.strategies.static.trace import Trace, feed
from fleettrain.utils.patching import patched


def table_name(layer_name: str) -> str:
    return f"table.{layer_name}"


def _look_up(name: str, layer: Any, keys: Any) -> Any:
    return server.look_up(table_name(name), keys, layer.dim, layer.lookup.table.spec.init_scale)


class Layout:
    """What the servers hold. It comes from the parameters alone, as a server sees no data."""

    def __init__(self, model: paddle.nn.Layer, optimizer: Any, strategy: Any) -> None:
        sparse = sparse_layers(model)
        self.tables: dict[str, Any] = {n: s for n, s in sparse.items() if isinstance(s, TableLayer)}
        self.embeddings = [layer for name, layer in sparse.items() if name not in self.tables]
        handles = {layer.handle.name for layer in self.tables.values()}
        trainable = [p for p in parameters_of(optimizer) if not p.stop_gradient]
        self.parameters = [p for p in trainable if p.name not in handles]
        self.optimizer, self.strategy = optimizer, strategy
        with programs.building(programs.new_program(), programs.new_program()):
            self._program = self.minimize(paddle.zeros([]))

    def minimize(self, loss: Any) -> Any:
        """The worker's program, in which every parameter takes part, so that all agree on them."""
        block = loss.block
        keys = paddle.zeros([1, 1], "int64")
        with programs.capturing():
            pairs = [(p, programs.variable_of(p)) for p in self.parameters]
            terms = [
                layer(keys) for layer in self.embeddings if not _read(block, layer.weight.name)
            ]
        for name, layer in self.tables.items():
            if not _read(block, table_name(name)):
                terms.append(_look_up(name, layer, keys))
        terms += [variable for p, variable in pairs if not _read(block, p.name)]
        loss = sum((0 * term.sum() for term in terms), loss)
        return server.minimize(loss, self.optimizer, pairs, self.strategy)

    def reader(self, name: str, memory: Memory) -> Any:
        """A function from keys to their rows on the servers."""
        return server.reader(self._program, table_name(name), memory)


def _read(block: Any, name: str) -> bool:
    return any(name in op.input_arg_names for op in block.ops)


class ServerGraph:
    """For one layout of batch: a program that reads from the servers, and an update for them."""

    def __init__(self, context: Context, layout: Layout, memory: Memory, data: Any) -> None:
        self._keys: list[tuple[str, Any]] = []
        main, startup = programs.new_program(), programs.new_program()
        with programs.building(main, startup):
            with self._on_servers(layout):
                self._trace = trace = Trace(context, data)
            program = layout.minimize(trace.loss.reshape([]))
            backward, update, self._gradients = server.cut(program)
        known = {name: t for name, t in trace.tensors.items() if name not in memory.tensors}
        memory.lend(known)
        fetch = [variable.name for variable in [*(keys for _, keys in self._keys), *trace.fetch]]
        self._differentiate, self.update = Runner(backward, memory, fetch), Runner(update, memory)
        self._memory = memory

    @contextmanager
    def _on_servers(self, layout: Layout) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in layout.tables.items():
                stack.enter_context(patched(layer, "forward", partial(self._embed, name, layer)))
            yield

    def _embed(self, name: str, layer: Any, ids: Any) -> Any:
        """`SparseEmbedding.forward`, in the graph."""
        if isinstance(ids, Ragged):
            raise ConfigError("Static cannot send ragged slots to a server. Use ParameterServer().")
        keys = ids = ids.astype("int64")
        if layer.per_slot and len(ids.shape) > 1:
            keys = paddle.bitwise_xor(ids, server.constant(layer.salts(ids.shape[-1])))
        self._keys.append((name, programs.kept(keys)))
        rows = _look_up(name, layer, keys).reshape([*ids.shape, layer.dim])
        if layer.padding_idx is not None:
            used = ids != server.constant(np.array([layer.padding_idx]))
            rows = rows * used.astype("float32").unsqueeze(-1)
        return rows

    def run(self, data: Any) -> tuple[StepOutput, list[tuple[str, np.ndarray]]]:
        """The outcome, and the keys that each table was asked for."""
        fetched = iter(self._differentiate(feed(data)))
        keys = [(name, next(fetched)) for name, _ in self._keys]
        return self._trace.outcome(fetched), keys

    def gradients_are_finite(self) -> bool:
        return all_finite([self._memory.get(n, sparse) for n, sparse in self._gradients.items()])
