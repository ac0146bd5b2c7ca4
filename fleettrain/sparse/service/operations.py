"""What a worker may ask of a server: a function of a `Table`, or a method of `Shard`.

The function's own signature checks both ends: the caller by its types, and the message at run time.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, get_args, get_origin, get_type_hints

import numpy as np

from fleettrain.sparse.service import wire
from fleettrain.sparse.service.shard import Shard
from fleettrain.sparse.table.staleness import compensate, merge
from fleettrain.sparse.table.table import Table

P = ParamSpec("P")
_ON_TABLE: list[Any] = [Table.status, Table.checksum, Table.read, Table.export, Table.chunk]
_ON_TABLE += [Table.clear, Table.restart, Table.write, Table.assign, Table.prune]
_ON_TABLE += [Table.update, compensate, merge]
_ON_TABLE += [Table.has, Table.count, Table.waiting_chunk, Table.write_waiting]
_ON_SHARD: list[Any] = [Shard.meet, Shard.agree, Shard.reschedule, Shard.open, Shard.drop]
_ON_SHARD += [Shard.stage, Shard.stage_counts, Shard.norm, Shard.commit]


def on_table(
    key: str, function: Callable[Concatenate[Table, P], Any], *arguments: P.args, **_: P.kwargs
) -> wire.Operation:
    """The message that calls `function` on a server's part of the table `key`."""
    return function.__name__, key, *arguments


def on_shard(
    method: Callable[Concatenate[Shard, int, P], Any], *arguments: P.args, **_: P.kwargs
) -> wire.Operation:
    """The message that calls `method` with the sender's rank."""
    return method.__name__, *arguments


def run(shard: Shard, rank: int, name: str, *arguments: Any) -> Any:
    """Carry out a message from worker `rank`. Any other name or argument raises."""
    function, parse = ALLOWED[name]
    if function in _ON_SHARD:
        return function(shard, rank, *parse(arguments))
    table, values = shard.table(rank, arguments[0]), parse(arguments[1:])
    if function in (Table.read, Table.export):  # before the reply takes the memory
        slots = table.slots if function is Table.export else 0
        wire.check_size(4 * len(values[0]) * table.spec.dim * (1 + slots))
    return function(table, *values)


def _fields(owner: Any) -> Callable[[Any], list[Any]]:
    """A parser for all that a function or a named tuple takes from a message."""
    hints = get_type_hints(owner)
    parsers = [_parser(hints[name]) for name in hints if name not in ("table", "rank", "return")]
    return lambda values: [parse(value) for parse, value in zip(parsers, values, strict=True)]


def _parser(kind: Any) -> Callable[[Any], Any]:
    if options := get_args(kind):  # a list, or a union of which the first type may be sent
        parse, optional = _parser(options[0]), type(None) in options
        if get_origin(kind) is list:
            return lambda values: [parse(value) for value in values]
        return lambda value: None if optional and value is None else parse(value)
    if hasattr(kind, "_fields"):
        fields = _fields(kind)
        return lambda values: kind(*fields(values))
    assert kind in (int, float, bool, str, np.ndarray), kind
    # Whoever takes an array checks it, since its shape depends on the table.
    return (lambda array: array) if kind is np.ndarray else kind


ALLOWED = {each.__name__: (each, _fields(each)) for each in _ON_TABLE + _ON_SHARD}
