"""Optimizer state that is split over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.compat.optimizers.direct_update import clipped
from fleettrain.compat.optimizers.settings import parameter_groups
from fleettrain.compat.optimizers.sharding import Shards, drop_state, narrowed
from fleettrain.compat.optimizers.state import load_optimizer_state, optimizer_state
from fleettrain.strategies.eager.update import Closure, Update
from fleettrain.strategies.engine import Context
from fleettrain.utils.log import say


class ShardedUpdate(Update):
    """Each rank updates the parameters that it owns, and sends them to the others.

    Every rank has the whole gradient, so clipping and callbacks work as they do without sharding.
    """

    def __init__(
        self, context: Context, optimizer: paddle.optimizer.Optimizer, dense: list[paddle.Tensor]
    ) -> None:
        super().__init__(context, optimizer, dense)
        self._state = state = context.state
        names = {p.name for p in dense if 0 not in p.shape}
        parameters = [p for p in self.parameters if p.name in names]
        self._shards = Shards(parameters) if parameters else None
        owners = self._shards.owners if self._shards else {}
        self._own = {name for name, rank in owners.items() if rank == state.rank}
        self._others = owners.keys() - self._own
        if self._own:
            with narrowed(optimizer, self._own):
                self._share = Update(context, optimizer, dense)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Hold one share of the state inside the block, and all of it again afterwards."""
        state = self._state
        drop_state(self.optimizer, self._others)
        yield
        own, fits = optimizer_state(self.optimizer, state.model), True
        for slots in self._each_share(own):
            try:
                if fits:
                    load_optimizer_state(self.optimizer, state.model, {**own, "slots": slots})
            except MemoryError:
                fits = False
                drop_state(self.optimizer, self._others)
                say("the optimizer's state does not fit on one device, so it stays sharded")

    def apply(self, closure: Closure) -> None:
        moved = [p for p in self.parameters if not p.stop_gradient]
        found = {p.name: (p, g) for p in moved if (g := self._gradient(p)) is not None}
        if not (found and self._shards):
            return
        self.started.update(found)
        if self._own & found.keys():
            self._clip(found)
            with narrowed(self.optimizer, self._own):
                self._share.apply(closure)
        group = self._state.group
        with self.context.hooks.around("around_communication"), group.watched():
            group.count(0)  # one rank's update may take longer than a collective waits
            self._shards.broadcast([parameter for parameter, _ in found.values()])

    def _clip(self, found: dict[str, tuple[paddle.Tensor, paddle.Tensor]]) -> None:
        for group in parameter_groups(self.optimizer):
            pairs = [found[p.name] for p in group["params"] if p.name in found]
            with paddle.no_grad():
                for parameter, result in clipped(group["grad_clip"], pairs):
                    if parameter.name in self._own and result is not found[parameter.name][1]:
                        found[parameter.name][1].copy_(result, False)

    def state_dict(self) -> dict[str, Any]:
        own = super().state_dict()
        slots = dict(own["slots"])
        for share in self._each_share(own):
            slots.update(share if self._state.is_main else {})
        return {**own, "slots": slots}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        others = {n for n, p in self._state.model.named_parameters() if p.name in self._others}
        slots = {path: each for path, each in state_dict["slots"].items() if path not in others}
        super().load_state_dict({**state_dict, "slots": slots})

    def _each_share(self, own: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The slots of each other rank in turn, so that few are in memory at once."""
        group = self._state.group
        for rank in range(group.size):
            slots = group.broadcast(own["slots"], rank)
            if rank != group.rank:
                yield slots
