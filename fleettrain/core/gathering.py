"""`all_gather`: the rows of all ranks, with gradients."""

from typing import Any, ClassVar, Literal, overload

import paddle
from paddle.autograd import PyLayer

from fleettrain.core.batch.seen import type_name
from fleettrain.distributed.collective import joined_group
from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.group import Group
from fleettrain.distributed.rows import RowExchange
from fleettrain.errors import ConfigError, PeerError

IN_A_GRAPH = "in a static graph, under Static, compile=True or export, as the ranks' sizes vary"
_SENT_AS_THEY_ARE = ("float32", "float64", "int32", "int64")


class MicroBatch:
    """Surrounds a rank's work on its rows of one micro-batch, in which other ranks may have none.

    Args:
        rows: this rank's.
        refusal: ends the sentence "all_gather cannot run", if it cannot.
    """

    current: ClassVar["MicroBatch | None"] = None
    failure: Exception | None = None  # in a backward pass, where Paddle makes an OSError of it

    def __init__(self, group: Group, rows: int, refusal: str | None = None) -> None:
        self.group, self.rows, self.refusal = group, rows, refusal
        self.calls = 0
        #: Whether the loss is complete. Later calls come from the backward pass, as by Recompute.
        self.closed = False
        #: A zero that depends on each call in turn. Added to the loss, it makes every rank run the
        #: backward pass of every call, in one order, whatever else its loss depends on.
        self.link: paddle.Tensor | None = None

    def __enter__(self) -> None:
        self._outer, MicroBatch.current = MicroBatch.current, self
        self.group.note_rows(busy=True)

    def __exit__(self, *error: object) -> None:
        MicroBatch.current = self._outer
        self.group.note_rows(busy=False)
        if self.failure:
            raise self.failure from None


def gathered() -> MicroBatch | None:
    """The micro-batch that is under way, if it has called `all_gather`."""
    scope = MicroBatch.current
    return scope if scope is not None and scope.calls else None


@overload
def all_gather(tensor: paddle.Tensor, *, return_start: Literal[False] = False) -> paddle.Tensor: ...
@overload
def all_gather(
    tensor: paddle.Tensor, *, return_start: Literal[True]
) -> tuple[paddle.Tensor, int]: ...
def all_gather(tensor: paddle.Tensor, *, return_start: bool = False) -> Any:
    """The rows of all ranks, in the order that one process has them. Gradients flow back to each.

    Call it in a step, a loss, `forward` or `on_batch`. The ranks may have different numbers of
    rows, or none. The loss may be over this rank's rows, or over all: the update is that of one
    process. Anywhere else, every rank must call it.

    Args:
        tensor: with the rows on its first axis. Its other sizes are the same on every rank.
        return_start: also return the place of this rank's first row in the result.

    Example:
        def training_step(self, batch):
            queries, keys = (all_gather(self(view)) for view in batch)
            return F.cross_entropy(queries @ keys.T, paddle.arange(len(keys)))
    """
    scope = MicroBatch.current
    if refusal := (scope and scope.refusal) or (not paddle.in_dynamic_mode() and IN_A_GRAPH):
        raise ConfigError(f"all_gather cannot run {refusal}. Use the default strategy, uncompiled.")
    if not isinstance(tensor, paddle.Tensor) or not tensor.ndim:
        raise ConfigError(f"all_gather takes a tensor with rows on its first axis: {tensor!r:.80}")
    group, start = scope.group if scope else _group(), 0
    if scope:
        scope.calls += 1
    if group.size > 1:
        tensor, start = _across(group, scope, tensor)
    return (tensor, start) if return_start else tensor


def _group() -> Group:
    group = joined_group()
    if group.size < detect_role().world_size:
        raise ConfigError("the ranks meet in a Trainer's first call, so call all_gather after that")
    return group


def _across(group: Group, scope: MicroBatch | None, tensor: paddle.Tensor) -> tuple[Any, int]:
    own = type_name(tensor.dtype)
    if "complex" in own:
        raise ConfigError("all_gather takes real numbers, so give it paddle.as_real(tensor)")
    sent = own if own in _SENT_AS_THEY_ARE else "float32" if "float" in own else "int32"
    learns = paddle.is_grad_enabled() and not tensor.stop_gradient
    name = "all_gather" + (f" number {scope.calls}" if scope else "") + " with gradients" * learns
    task = RowExchange("rows", name, tuple(tensor.shape[1:]), sent, needs_all=scope is None)
    tensor = tensor if sent == own else tensor.astype(sent)
    counts, result = group.with_rows(task, tensor.shape[0], tensor.detach())
    if learns and sum(counts):
        chained = scope is not None and not scope.closed
        link = scope.link if scope and chained else None
        if link is None:
            link = paddle.zeros([], "float32")
            link.stop_gradient = False
        result, link = _Gathered.apply(tensor, link, (group, task, result))
        if scope and chained:
            scope.link = link
    return result if sent == own else result.astype(own), sum(counts[: group.rank])


class _Gathered(PyLayer):
    """Ties the gathered rows to this rank's own."""

    @staticmethod
    def forward(context: Any, tensor: paddle.Tensor, link: paddle.Tensor, rest: Any) -> Any:
        context.group, context.task, result = rest
        context.shape = tensor.shape
        return result.clone(), link.clone()

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor, link: paddle.Tensor) -> Any:
        task = context.task._replace(kind="gradients", name=f"the backward of {context.task.name}")
        try:
            _, own = context.group.with_rows(task, context.shape[0], gradient)
        except (ConfigError, PeerError) as error:
            if MicroBatch.current:
                MicroBatch.current.failure = error
            raise
        return paddle.zeros(context.shape, task.dtype) if own is None else own, link.clone()
