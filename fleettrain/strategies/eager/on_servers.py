"""Dense parameters that the servers hold during `fit`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.compat.optimizers.direct_update import clipped
from fleettrain.compat.optimizers.settings import learning_rate_factor, parameter_groups
from fleettrain.compat.optimizers.state import load_optimizer_state, optimizer_state
from fleettrain.compat.tensors import gradient
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.training.dense import Blocks
from fleettrain.sparse.training.learner import rule_for
from fleettrain.strategies.eager.tables import Placement
from fleettrain.strategies.eager.update import Closure, Update
from fleettrain.strategies.engine import Context


def by_path(model: paddle.nn.Layer, parameters: list[paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """Those of the model's parameters that are among `parameters`."""
    wanted = {id(parameter) for parameter in parameters}
    return {path: p for path, p in model.named_parameters() if id(p) in wanted}


class ServerUpdate(Update):
    """The servers run the optimizer, on each worker's gradients as they come."""

    def __init__(
        self,
        context: Context,
        optimizer: paddle.optimizer.Optimizer,
        dense: list[paddle.Tensor],
        placement: Placement,
    ) -> None:
        super().__init__(context, optimizer, dense)
        self._model, self._compensation = context.state.model, placement.options.delay_compensation
        self._hosted = False
        self._blocks: list[tuple[dict[str, Any], list[Blocks]]] = []
        named, open_table = by_path(self._model, dense), placement.connect().open
        for group in parameter_groups(optimizer):
            members = {id(parameter) for parameter in group["params"]}
            alike: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
            for path, parameter in named.items():
                if id(parameter) in members:
                    rule = rule_for(optimizer, group, parameter)
                    alike[rule, learning_rate_factor(optimizer, parameter)][path] = parameter
            self._blocks.append((group, [Blocks(each, open_table) for each in alike.values()]))

    @contextmanager
    def training(self) -> Iterator[None]:
        yield
        if self._hosted:
            own = optimizer_state(self.optimizer, self._model)
            load_optimizer_state(self.optimizer, self._model, self._with_slots(own))
        self.context.state.group.barrier()

    def _each(self) -> Iterator[tuple[Blocks, Rule]]:
        for group, all_blocks in self._blocks:
            for blocks in all_blocks:
                first = next(iter(blocks.parameters.values()))
                yield blocks, rule_for(self.optimizer, group, first)

    def _with_slots(self, state: dict[str, Any]) -> dict[str, Any]:
        for blocks, rule in self._each():
            state["slots"].update(blocks.slots(rule))
        return state

    def upload(self) -> None:
        """On the main worker: give the servers the parameters and their optimizer state."""
        slots = optimizer_state(self.optimizer, self._model)["slots"]
        for blocks, rule in self._each():
            blocks.upload(rule, slots)

    def pull(self) -> None:
        """Take the parameters from the servers."""
        self._hosted = True
        for _, all_blocks in self._blocks:
            for blocks in all_blocks:
                blocks.pull()

    def apply(self, closure: Closure) -> None:
        found = {}
        for group, _ in self._blocks:
            pairs = [(p, g) for p in group["params"] if (g := gradient(p)) is not None]
            with paddle.no_grad():
                pairs = clipped(group["grad_clip"], pairs)
            found.update({id(p): g for p, g in pairs if not p.stop_gradient})
        for blocks, rule in self._each():
            gradients = [found.get(id(parameter)) for parameter in blocks.parameters.values()]
            blocks.push(gradients, rule, self._compensation)
        self.pull()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return self._with_slots(state) if self.context.state.is_main else state
