"""Keeping the ranks in step while BatchNorm exchanges its statistics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import paddle

from fleettrain.compat.batch_norm import shared_statistics
from fleettrain.strategies.engine import Context

_DONE, _FORWARD, _BACKWARD = range(3)


class SyncBatchNorm:
    """Before each forward and backward pass, the ranks find out which of them have one.

    Nearly always all do, and sums are all-reduced on the device. Otherwise, as in a tiny last
    batch, they travel as host messages, which an idle rank can answer without knowing the model.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._group = context, context.state.group
        self._phase, self._everyone = _DONE, True

    def applied(self) -> AbstractContextManager[None]:
        """Surrounds `fit`. Layers in eval mode keep to their running statistics."""
        model = self._context.state.model
        return shared_statistics(model, lambda: self._phase != _DONE, self._total)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds the micro-batches of a step."""
        hook = self._context.objective.register_forward_pre_hook(lambda *_: self._begin(_FORWARD))
        try:
            yield
        finally:
            hook.remove()
            self._phase = _DONE

    def begin_backward(self) -> None:
        """Call before each backward pass."""
        self._begin(_BACKWARD)

    def finish(self) -> None:
        """Call after the last micro-batch, to serve the ranks that have more."""
        self._begin(_DONE)

    def _begin(self, phase: int) -> None:
        """End this rank's last phase, and sit out the others' until it is the turn of `phase`."""
        group = self._group
        with self._context.hooks.around("around_communication"):
            if self._phase != _DONE and not self._everyone:
                group.gather(None)
            while True:
                counts = group.sum([phase == each for each in (_DONE, _FORWARD, _BACKWARD)])
                if not any(counts[phase + 1 :]):
                    break
                while any(part is not None for part in group.gather(None)):
                    pass
        self._phase, self._everyone = phase, counts[phase] == group.size

    def _total(self, values: paddle.Tensor) -> paddle.Tensor:
        if self._everyone:
            if values.place.is_cpu_place():
                self._group.count(0)  # another rank may be further behind than gloo waits
            total = values.clone()
            paddle.distributed.all_reduce(total)
            return total
        parts = self._group.gather(values.numpy())
        return paddle.to_tensor(sum(part for part in parts if part is not None))
