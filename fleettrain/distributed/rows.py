"""Exchanges among the ranks that have rows. The others take part without knowing the model."""

import zlib
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError


class RowExchange(NamedTuple):
    """All that an idle rank must know of an exchange. The busy ranks must agree on it.

    Attributes:
        kind: "rows" joins the ranks' rows. "gradients" adds up those of the joined rows, and gives
            each rank its own. "values" lists the busy ranks' host values.
        name: where in the script the ranks are, for messages.
        shape, dtype: of one row.
        needs_all: whether no rank can be idle here.
        optional: whether a rank with rows may leave out these "values". Its own is then [].
        place: how many micro-batches each busy rank has finished since the ranks last met.
    """

    kind: str
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    needs_all: bool = False
    optional: bool = False
    place: int = 0


def exchange(
    group: Group, task: RowExchange | None, rows: int = 0, value: Any = None, begun: int = 0
) -> tuple[list[int], Any]:
    """On every rank: the rows of each, and the result. A rank that is idle has no `task`.

    `begun` is `place` and any micro-batch under way. It shows a rank that has left `task` out.
    """
    mark = zlib.crc32(repr(task).encode())
    own = [number * (rank == group.rank) for number in (rows, mark) for rank in range(group.size)]
    sums = [int(total) for total in group.sum(own)]
    counts, marks = sums[: group.size], sums[group.size :]
    if task is None or len(set(marks)) > 1:
        task = _agreed(group.gather((task and tuple(task), begun)))
    if task.kind == "values":
        value = [] if value is None and begun > task.place else value
        return counts, [each for each in group.gather(value) if each is not None]
    if not sum(counts):
        return counts, value
    with group.watched(), paddle.no_grad(), paddle.amp.auto_cast(False):
        if task.kind == "rows":
            return counts, _joined(task, counts, value if rows else None)
        total = paddle.zeros([sum(counts), *task.shape], task.dtype)
        total = total if value is None else total + value  # the script's gradient stays as it is
        dist.all_reduce(total)
        start = sum(counts[: group.rank])
        return counts, total[start : start + rows].clone() if rows else None


def _joined(task: RowExchange, counts: list[int], own: paddle.Tensor | None) -> paddle.Tensor:
    pieces = [] if own is None else [own]
    if missing := max(counts) - (0 if own is None else own.shape[0]):
        pieces.append(paddle.zeros([missing, *task.shape], task.dtype))
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, paddle.concat(pieces))
    return paddle.concat([part[:count] for part, count in zip(parts, counts, strict=True) if count])


def _agreed(views: list[tuple[Any, int]]) -> RowExchange:
    tasks = [task and RowExchange(*task) for task, _ in views]
    first = min(filter(None, tasks), key=lambda task: task.place)
    for rank, (task, (_, begun)) in enumerate(zip(tasks, views, strict=True)):
        left_out = begun > first.place and not first.optional
        if task != first and (task or left_out or first.needs_all):
            is_here = task and task.place == first.place
            other = f"is at {_words(task)}" if is_here else "has left it out"
            raise ConfigError(
                f"rank {tasks.index(first)} is at {_words(first)}, while rank {rank} {other}. Call "
                "all_gather on every rank, in the same order, with tensors that differ only in "
                "their first size. Pad any other size to a fixed one."
            )
    return first


def _words(task: RowExchange) -> str:
    return task.name + f" of {task.dtype} {[-1, *task.shape]}" * (task.kind != "values")
