"""Where the sparse tables of a model are."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.strategies.engine import Context
from fleettrain.strategies.options import ParameterServer

if TYPE_CHECKING:  # they load gRPC and numba
    from fleettrain.sparse.service.connection import Connection
    from fleettrain.sparse.training.tables import Tables


class Placement:
    """The tables, if any, are in this process, on dedicated servers or sharded over the workers."""

    def __init__(self, context: Context, options: ParameterServer) -> None:
        self.options, self._context = options, context
        self.tables: Tables | None = None
        self.connection: Connection | None = None

    def describe(self) -> str | None:
        """A few words for the summary, unless everything is in this process."""
        if self.connection is None:
            return None
        count, place = len(self._context.role.servers), "a shard on each worker"
        place = f"{count} server{'s' * (count > 1)}" if count else place
        return f"parameter server ({self.options.mode}, {place})"

    def connect(self) -> "Connection":
        """This worker's connection to the shards. A server serves here, and then exits."""
        if self.connection is None:
            from fleettrain.sparse.service import connection

            role, tls = self._context.role, self.options.tls
            if role.kind == "server":
                connection.serve(role, tls)
            self.connection = connection.connect(role, self._context.state.device, tls)
        return self.connection

    def refresh(self) -> None:
        """On every worker: take up the tables that the model has now. During `fit` they stay."""
        state, role = self._context.state, self._context.role
        if self.tables is not None:
            if not self.tables.in_fit:
                self.tables.refresh()
        elif role.servers or self.options.mode != "sync" or sparse_layers(state.model):
            from fleettrain.sparse.training.tables import Tables

            remote = self.connect().open if role.servers or role.world_size > 1 else None
            self.tables = Tables(state.model, self._context.seed, state.group, remote)

    def parts(self, with_optimizer: bool) -> Iterator[Any]:
        """As `Engine.parts`."""
        if self.tables:
            from fleettrain.sparse.training.parts import parts_of

            yield from parts_of(self.tables, with_optimizer)

    def load_parts(self, parts: Iterable[Any]) -> None:
        """As `Engine.load_parts`."""
        self.refresh()
        if self.tables:
            from fleettrain.sparse.training.parts import load_parts

            load_parts(self.tables, parts)
