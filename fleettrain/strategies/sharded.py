"""Optimizer state that is split over the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import paddle

from fleettrain.compat.direct_update import clipped
from fleettrain.compat.optimizer import load_optimizer_state, optimizer_state
from fleettrain.compat.optimizer_settings import parameter_groups
from fleettrain.compat.sharding import Shards, drop_state, narrowed
from fleettrain.errors import ConfigError
from fleettrain.strategies.update import Updater
from fleettrain.utils.log import say

if TYPE_CHECKING:
    from fleettrain.core.state import State


class Sharded(Updater):
    """Each rank updates the parameters that it owns, and sends them to the others.

    Every rank has the whole gradient, so clipping and callbacks work as they do without sharding.
    """

    def __init__(self, state: State, started: set[str], dense: list[paddle.Tensor]) -> None:
        optimizer = state.optimizer
        if isinstance(optimizer, paddle.optimizer.LBFGS) or hasattr(optimizer, "inner_optimizer"):
            raise ConfigError(
                f"{type(optimizer).__name__} cannot be split by parameter. "
                "Leave out shard_optimizer, or use another optimizer."
            )
        super().__init__(optimizer)
        self._state, self.started = state, started
        names = {p.name for p in dense if 0 not in p.shape}
        parameters = [p for p in self.parameters if p.name in names]
        self._shards = Shards(parameters) if parameters else None
        owners = self._shards.owners if self._shards else {}
        self._own = {name for name, rank in owners.items() if rank == state.rank}
        self._others = owners.keys() - self._own
        if self._own:
            with narrowed(optimizer, self._own):
                self._share = Updater(optimizer)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hold one share of the state inside the block, and all of it again afterwards."""
        state = self._state
        drop_state(state.optimizer, self._others)
        yield
        own, fits = optimizer_state(state.optimizer, state.model), True
        for slots in self._each_share(own):
            try:
                if fits:
                    load_optimizer_state(state.optimizer, state.model, {**own, "slots": slots})
            except MemoryError:
                fits = False
                drop_state(state.optimizer, self._others)
                say("the optimizer's state does not fit on one device, so it stays sharded")

    def update(self) -> None:
        moved = [p for p in self.parameters if not p.stop_gradient]
        found = {p.name: (p, g) for p in moved if (g := self._gradient(p)) is not None}
        if not (found and self._shards):
            return
        self.started.update(found)
        if self._own & found.keys():
            self._clip(found)
            with narrowed(self.optimizer, self._own):
                self._share.update()
        group = self._state.group
        with self._state.hooks.around("around_communication"), group.watched():
            group.count(0)  # one rank's update may take longer than a collective waits
            self._shards.broadcast([parameter for parameter, _ in found.values()])

    def _clip(self, found: dict[str, tuple[paddle.Tensor, paddle.Tensor]]) -> None:
        for group in parameter_groups(self.optimizer):
            pairs = [found[p.name] for p in group["params"] if p.name in found]
            with paddle.no_grad():
                for parameter, result in clipped(group["grad_clip"], pairs):
                    if parameter.name in self._own and result is not found[parameter.name][1]:
                        found[parameter.name][1].copy_(result, False)

    def gathered(self, own: dict[str, Any]) -> dict[str, Any]:
        """This rank's `optimizer_state`, which on the main rank gains every share."""
        slots = dict(own["slots"])
        for share in self._each_share(own):
            slots.update(share if self._state.is_main else {})
        return {**own, "slots": slots}

    def share_of(self, whole: dict[str, Any]) -> dict[str, Any]:
        """An `optimizer_state` without the other ranks' shares."""
        others = {n for n, p in self._state.model.named_parameters() if p.name in self._others}
        return {**whole, "slots": {n: s for n, s in whole["slots"].items() if n not in others}}

    def _each_share(self, own: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The slots of each other rank in turn, so that few are in memory at once."""
        group = self._state.group
        for rank in range(group.size):
            slots = group.broadcast(own["slots"], rank)
            if rank != group.rank:
                yield slots
