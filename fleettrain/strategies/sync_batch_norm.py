"""Keeping the ranks in step while BatchNorm exchanges its statistics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import paddle

from fleettrain.compat.batch_norm import shared_statistics
from fleettrain.errors import ConfigError

if TYPE_CHECKING:
    from fleettrain.core.state import State

_DONE, _FORWARD, _BACKWARD = range(3)


class SyncBatchNorm:
    """Before each forward and backward pass, the ranks find out which of them have one.

    Nearly always all do, and sums are all-reduced on the device. Otherwise, as in a tiny last
    batch, they travel as host messages, which an idle rank can answer without knowing the model.
    """

    def __init__(self, state: State) -> None:
        if state.objective.compiles:
            raise ConfigError("sync_batch_norm cannot be compiled, so leave out compile=True")
        self._state, self._group = state, state.group
        self._phase, self._everyone = _DONE, True

    def applied(self) -> AbstractContextManager[None]:
        return shared_statistics(self._state.model, lambda: self._phase != _DONE, self._total)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds the passes of a step."""
        hook = self._state.objective.register_forward_pre_hook(lambda *_: self._begin(_FORWARD))
        try:
            yield
        finally:
            hook.remove()
            self._phase = _DONE

    def begin_backward(self) -> None:
        self._begin(_BACKWARD)

    def end_passes(self) -> None:
        self._begin(_DONE)

    def _begin(self, phase: int) -> None:
        """End this rank's last phase, and sit out the others' until it is the turn of `phase`."""
        group = self._group
        with self._state.hooks.around("around_communication"):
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
            total = values.clone()
            paddle.distributed.all_reduce(total)
            return total
        parts = self._group.gather(values.numpy())
        return paddle.to_tensor(sum(part for part in parts if part is not None))
