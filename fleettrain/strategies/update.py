"""Applying dense gradients."""

from collections.abc import Callable

import paddle

from fleettrain.compat.direct_update import direct_update
from fleettrain.compat.optimizer import parameters_of
from fleettrain.compat.tensors import gradient, zero_gradient
from fleettrain.cpu import tuning


class Updater:
    """Gives the result of `optimizer.step(); optimizer.clear_grad()`, faster.

    `clear_grad` fills gradients with zeros, which the next backward pass then adds to. Dropping
    them saves both passes over memory. The zeros matter only for a parameter that sits a step out,
    which momentum and decay still move, so only that one gets them.
    """

    def __init__(self, optimizer: paddle.optimizer.Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters = parameters_of(optimizer)
        self.started: set[str] = set()  # names of the parameters that have had a gradient
        self._direct: Callable[[list[paddle.Tensor]], None] | None = None
        self._present: list[bool] = []  # which parameters had a gradient in the last step

    def gradients(self) -> list[paddle.Tensor]:
        return [found for p in self.parameters if (found := gradient(p)) is not None]

    def update(self) -> None:
        gradients = [None if p.stop_gradient else self._gradient(p) for p in self.parameters]
        present = [found is not None for found in gradients]
        gradients = [found for found in gradients if found is not None]
        if present != self._present:
            self._present = present
            moved = [p for p, has in zip(self.parameters, present, strict=True) if has]
            self.started.update(p.name for p in moved)
            if tuning.enabled():
                self._direct = direct_update(self.optimizer, moved, gradients)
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
