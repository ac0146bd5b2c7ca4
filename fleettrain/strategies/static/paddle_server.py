"""`Static` in a job with servers: Paddle's own parameter server."""

import dataclasses
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np

from fleettrain.compat.buffers import replace
from fleettrain.compat.tensors import assign
from fleettrain.core.weights import get_weights
from fleettrain.data.plan import Batch
from fleettrain.distributed.group import Group
from fleettrain.distributed.joining import resolve
from fleettrain.distributed.liveness import Silence, Watchdog, peer_timeout
from fleettrain.errors import ConfigError, PeerError
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.sparse.training.parts import load_parts, parts_of
from fleettrain.sparse.training.tables import Tables
from fleettrain.strategies.engine import Context, Engine, Record, StepLoss, Totals
from fleettrain.strategies.static import options, server_options
from fleettrain.strategies.static.compat import programs, server
from fleettrain.strategies.static.compat.programs import Memory
from fleettrain.strategies.static.server_graph import Layout, ServerGraph, table_name
from fleettrain.strategies.static.trace import Traces, without_unused

_KEYS_PER_PULL = 1 << 16


class PaddleServerEngine(Engine):
    """The servers live for one `fit`. Workers copy the tables to evaluate and to save them."""

    apart = "on Paddle's parameter server, whose workers train apart"

    def __init__(self, context: Context, fleet_strategy: Any) -> None:
        super().__init__(context)
        self.fleet_strategy = fleet_strategy
        self._worker: server.Worker | None = None
        self._used = False
        self._behind = False  # the model has yet to get what the last steps sent

    def describe(self) -> str:
        return f"static graph on Paddle's parameter server ({'geo' if self._geo else 'async'})"

    def start(self) -> None:
        context, state, role = self.context, self.state, self.context.role
        options.check_optimizers(context)
        optimizer = server_options.optimizer_of(state)
        self._strategy = server_options.resolve(self.fleet_strategy, context, optimizer)
        self._geo = self._strategy.a_sync_configs["k_steps"] > 0
        self._servers = [resolve(address) for address in role.servers]
        addresses = [f"{host}:{port}" for host, port in self._servers]
        serves = role.kind == "server"
        for name in sparse_layers(state.model):
            server.add_table(self._strategy, table_name(name), len(addresses))
        server.join(serves, role.rank, role.world_size, addresses, self._strategy)
        if serves:
            Layout(state.model, optimizer, self._strategy)
            # Paddle's server only logs a port that is taken, and then ends as if it had served.
            socket.create_server(self._servers[role.rank]).close()
            server.serve()
            sys.exit(0)
        master = role.master or next(iter(role.workers), None)
        if not master and role.world_size > 1:
            raise ConfigError("under Static the workers meet too, so set PADDLE_TRAINER_ENDPOINTS")
        context.role = dataclasses.replace(role, master=master)
        super().start()
        self.group = state.group
        self._copies = Tables(state.model, context.seed, Group(), None)

    @contextmanager
    def training(self) -> Iterator[None]:
        state = self.state
        options.check_run(state)
        if self._used or self._copies.has_rows():
            raise ConfigError(
                "Paddle's server trains its tables from the start, in one call of fit. To go on "
                "from trained tables, use ParameterServer()."
            )
        self._used = True
        self._layout = layout = Layout(state.model, state.optimizer, self._strategy)
        self._memory = memory = Memory()
        memory.lend({parameter.name: parameter for parameter in layout.parameters})
        if self._geo:  # then the optimizer runs here
            memory.lend(programs.optimizer_slots(state.optimizer, layout.parameters))
        self._graphs = Traces(
            self.context, lambda data: ServerGraph(self.context, layout, memory, data)
        )
        self._readers = {name: layout.reader(name, memory) for name in layout.tables}
        with _watching(self._servers), self.group.watched():
            self._worker = worker = server.Worker(memory)
            self.group.barrier()  # the first worker has given the servers its weights
            try:
                yield
            except BaseException:
                self._worker = None
                worker.stop(lambda: None, last=True)
                raise
        self._worker = None
        worker.stop(self.group.barrier, last=self.group.rank == 0)

    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        state, memory, totals, faulty = self.state, self._memory, Totals(), False
        assert self._worker
        for batch in without_unused(batches, self.context.objective):  # one at most
            graph = self._graphs.get(batch.data)
            with self.context.hooks.around("around_communication"):
                if not self._geo:
                    self._worker.pull_dense()
            with self.context.hooks.around("around_backward"):
                output, keys = graph.run(batch.data)
            if weight := batch.rows if output.weight is None else float(output.weight):
                summed, faulty = (
                    self.context.objective.loss.summed,
                    not graph.gradients_are_finite(),
                )
                totals = totals.plus(output.loss.item(), weight, batch.rows, summed)
                record(output, batch)
            for name, asked in keys:
                self._note(name, asked)
        with self.context.hooks.around("around_communication"):
            *sums, faults = self.group.sum([*totals, faulty])
        state.loss, weights = self._step_loss(Totals(*sums))
        self.check_finite(state.loss, not faults)
        if totals.weight:
            with self.context.hooks.around("around_update"):
                memory.set_rate(state.optimizer.get_lr(), "float32")
                graph.update()
        memory.take_back()
        self._behind = True
        return StepLoss(state.loss, weights)

    def _note(self, name: str, keys: np.ndarray) -> None:
        """The servers cannot list their rows, so the copy keeps a place for each key."""
        layer = self._layout.tables[name]
        table, keys = layer.lookup.table, keys.reshape(-1)
        new = np.unique(keys[~table.has(keys)])
        table.assign(new, np.zeros((len(new), layer.dim), np.float32))

    def synchronize(self) -> None:
        super().synchronize()
        if self._worker is None or not self._behind:
            return
        self._behind = False
        self._worker.flush()
        self.group.barrier()
        if not self._geo:
            self._worker.pull_dense()
        for name, layer in self._layout.tables.items():
            keys = np.unique(np.concatenate(self.group.gather(layer.rows()[0])))
            for start in range(0, len(keys), _KEYS_PER_PULL):
                some = keys[start : start + _KEYS_PER_PULL]
                layer.lookup.table.assign(some, self._readers[name](some))
            layer.lookup.filled = True
            assign(layer.handle, np.ones(1, np.float32))
        # With geo a thread goes on exchanging the weights, so the model leaves that memory alone.
        self._memory.take_back()
        weights = self.group.broadcast(get_weights(self.state.model))
        for name, tensor in self.state.model.state_dict().items():
            replace(tensor, weights[name])

    def parts(self, with_optimizer: bool) -> Iterator[Any]:
        return parts_of(self._copies, with_optimizer=False)

    def load_parts(self, parts: Iterable[Any]) -> None:
        load_parts(self._copies, self.group.broadcast(list(parts)))


def _watching(servers: Sequence[tuple[str, int]]) -> closing[Watchdog]:
    """Paddle's workers do not wait for the servers to start, and hang for ever if one dies."""
    silence: Silence[tuple[str, int]] = Silence()

    def answers(address: tuple[str, int]) -> bool:
        with suppress(OSError), socket.create_connection(address, 1):
            silence.heard(address)
            return True
        return False

    def failure(seconds: float) -> str | None:
        lost = silence.longer_than(seconds)
        return "the server at {}:{} does not answer".format(*lost[0]) if lost else None

    def watch() -> str | None:
        return None if all([*map(answers, servers)]) else failure(peer_timeout())

    for address in servers:
        silence.heard(address)
    while not all([*map(answers, servers)]):
        if reason := failure(10 * peer_timeout()):
            raise PeerError(reason)
        time.sleep(0.2)
    return closing(Watchdog(watch, patience=0))
