"""Single values that steps and hooks log, averaged like the loss."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import paddle

from fleettrain.compat.reading import fetched, number
from fleettrain.core.loss.step_output import describe, is_scalar
from fleettrain.errors import ConfigError

_UNREAD = 256


class Scalars:
    """A weighted mean for each name. Tensors are read many at once.

    A value that is logged during a micro-batch is about this rank's rows of it, and counts as its
    loss does. Any other is about the whole step, and counts by the step's rows.

    Args:
        taken: names that belong to other results.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"epoch", "step", "loss", *taken}
        self._step = self._rows = 0
        self.pending: list[tuple[str, Any]] = []  # logged, and of no weight yet
        self._unread: list[tuple[str, Any, Any, int]] = []
        self._totals: dict[str, list[float]] = {}  # the total and the weight
        self._latest: dict[str, list[float]] = {}  # those of one step, and that step

    def log(self, name: str, value: Any) -> None:
        """Take a value, whose weight follows from what happens next."""
        if not (isinstance(name, str) and is_scalar(value)):
            raise ConfigError(
                f"state.log takes a name and one number, not {name!r} and {describe(value)}"
            )
        is_tensor = isinstance(value, paddle.Tensor)
        self.pending.append((name, value.detach() if is_tensor else number(value)))

    def add(self, scalars: Mapping[str, Any], weight: Any, counts: Mapping[str, Any]) -> None:
        """Count those of a micro-batch, and all that was logged before it ended.

        `counts` has the weights of those that do not count as the loss does.
        """
        logged, self.pending = self.pending, []
        for name, value in (*scalars.items(), *logged):
            if name in self._taken:
                raise clash(name)
            self._unread.append((name, value, counts.get(name, weight), self._step))
        if len(self._unread) > _UNREAD:
            self._read()

    def begin_step(self, step: int, rows: int) -> None:
        """In training, before the first micro-batch of a step of `rows` rows over all ranks."""
        self._step, self._rows = step, rows
        self.settle()

    def settle(self) -> None:
        """Count what was logged outside any micro-batch."""
        if self.pending:
            self.add({}, max(self._rows, 1), {})

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for name, value, weight, step in fetched(unread):
            value, weight = number(value), number(weight)
            # As with the loss: a training step may have been skipped, and an evaluation shows it.
            if weight and (math.isfinite(value) or not step):
                self._merge_total(name, value * weight, weight)
                self._merge_latest(name, value * weight, weight, step)
            else:
                self._merge_total(name, 0, 0)

    def _merge_total(self, name: str, total: float, weight: float) -> None:
        own = self._totals.get(name, (0.0, 0.0))
        self._totals[name] = [own[0] + total, own[1] + weight]

    def _merge_latest(self, name: str, total: float, weight: float, step: float) -> None:
        own = self._latest.get(name)
        if own is None or step > own[2]:
            self._latest[name] = [total, weight, step]
        elif step == own[2]:
            self._latest[name] = [own[0] + total, own[1] + weight, step]

    def values(self) -> dict[str, float]:
        """The mean of each, in an order that does not depend on which rank logged what."""
        self._read()
        totals = sorted(self._totals.items())
        return {name: total / weight if weight else math.nan for name, (total, weight) in totals}

    def latest(self) -> dict[str, tuple[int, float]]:
        """The last step in which each was logged, and its mean there."""
        self._read()
        return {name: (int(s), total / w) for name, (total, w, s) in sorted(self._latest.items())}

    def state(self) -> dict[str, Any]:
        """The totals, as plain values. Empty if nothing was logged."""
        self.settle()
        self._read()
        return {"totals": dict(self._totals), "latest": dict(self._latest)} if self._totals else {}

    def merge(self, state: Mapping[str, Any]) -> None:
        """Add the totals of another rank, or of a checkpoint."""
        for name, each in state.get("totals", {}).items():
            self._merge_total(name, *each)
        for name, each in state.get("latest", {}).items():
            self._merge_latest(name, *each)

    @classmethod
    def of(cls, states: Iterable[Mapping[str, Any]]) -> "Scalars":
        """Those of several ranks as one."""
        whole = cls()
        for state in states:
            whole.merge(state)
        return whole


def clash(name: str) -> ConfigError:
    return ConfigError(f"another result is called {name!r}. Log the scalar under another name")
