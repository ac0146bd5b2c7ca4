"""Applying dense gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from fleettrain.compat.optimizers.direct_update import direct_update
from fleettrain.compat.optimizers.state import load_optimizer_state, optimizer_state, parameters_of
from fleettrain.compat.tensors import all_finite, gradient, zero_gradient
from fleettrain.cpu import tuning
from fleettrain.cpu.update import FusedUpdate, fused_update
from fleettrain.strategies.engine import Context

#: Computes the gradients again and returns the loss, for an optimizer that searches.
Closure = Callable[[], paddle.Tensor]


class Update:
    """Gives the result of `optimizer.step(); optimizer.clear_grad()`, faster.

    `clear_grad` fills gradients with zeros, which the next backward pass then adds to. Dropping
    them saves both sweeps over memory. The zeros matter only for a parameter that sits a step out,
    which momentum and decay still move, so only that one gets them.
    """

    def __init__(
        self, context: Context, optimizer: paddle.optimizer.Optimizer, dense: list[paddle.Tensor]
    ) -> None:
        self.context, self.optimizer, self.dense = context, optimizer, dense
        self.parameters = parameters_of(optimizer)
        self.started: set[str] = set()  # names of the parameters that have had a gradient
        self._direct: Callable[[list[paddle.Tensor]], None] | None = None
        self._present: list[bool] = []  # which parameters had a gradient in the last step

    def training(self) -> AbstractContextManager[None]:
        """Surrounds `fit`. Afterwards the optimizer has its whole state, for any strategy."""
        return nullcontext()

    def gradients(self) -> list[paddle.Tensor]:
        """The gradients that `apply` would use."""
        return [found for p in self.parameters if (found := gradient(p)) is not None]

    def gradients_are_finite(self) -> bool:
        """Whether the dense ones of those are free of NaN and infinity."""
        if isinstance(self._direct, FusedUpdate):
            return self._direct.all_finite(self.gradients())
        return all_finite(self.gradients())

    def apply(self, closure: Closure) -> None:
        """Clip the gradients, and move the parameters."""
        if isinstance(self.optimizer, paddle.optimizer.LBFGS):
            return self.optimizer.step(closure)
        gradients = [None if p.stop_gradient else self._gradient(p) for p in self.parameters]
        present = [found is not None for found in gradients]
        gradients = [found for found in gradients if found is not None]
        if present != self._present:
            self._present = present
            moved = [p for p, has in zip(self.parameters, present, strict=True) if has]
            self.started.update(p.name for p in moved)
            if tuning.enabled():
                fused = fused_update(self.optimizer, moved, gradients)
                self._direct = fused or direct_update(self.optimizer, moved, gradients)
        if self._direct:
            self._direct(gradients)
        else:
            self.optimizer.step()

    def _gradient(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        found = gradient(parameter)
        if found is None and parameter.name in self.started:
            zero_gradient(parameter)
            return gradient(parameter)
        return found

    def state_dict(self) -> dict[str, Any]:
        """On every worker: a view of the optimizer's state, which is whole on the main one."""
        model = self.context.state.model
        started = [path for path, p in model.named_parameters() if p.name in self.started]
        return {**optimizer_state(self.optimizer, model), "started": started}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the `state_dict` of any kind of update."""
        model, paths = self.context.state.model, set(state_dict.get("started", ()))
        load_optimizer_state(self.optimizer, model, state_dict)
        self.started = {p.name for path, p in model.named_parameters() if path in paths}
