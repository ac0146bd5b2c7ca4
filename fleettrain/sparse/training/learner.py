"""One table and the optimizer that trains it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import LBFGS, Optimizer

from fleettrain.compat.optimizers.settings import RowOptimizer, rule_settings
from fleettrain.errors import ConfigError
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.protocol import Initial, SharedRowStore
from fleettrain.sparse.table.rules import STATE, Rule
from fleettrain.sparse.table.table import Table
from fleettrain.sparse.training.adapter import EmbeddingAdapter
from fleettrain.sparse.training.lookup import Lookup


def rule_for(optimizer: Optimizer, group: dict[str, Any], parameter: paddle.Tensor) -> Rule:
    """The rule by which a server does what `optimizer` would now do to `parameter`."""
    settings = rule_settings(optimizer, group, parameter)
    if settings is None:
        raise ConfigError(
            f"Servers cannot run {type(optimizer).__name__}, and this job keeps weights on them. "
            "Use SGD, Momentum, Adagrad, Adam, AdamW or fleettrain.FTRL, or train in one process."
        )
    return Rule(**settings)


class Learner:
    """Lives as long as its layer, so that another `fit` with the same optimizer carries on."""

    def __init__(
        self, lookup: Lookup, handle: paddle.Tensor, adapter: EmbeddingAdapter | None
    ) -> None:
        self.lookup, self.handle, self.adapter = lookup, handle, adapter
        self.optimizer: Optimizer | None = None
        self.group: dict[str, Any] | None = None  # the optimizer's group that holds the table
        self.borrowed: RowOptimizer | None = None  # for an optimizer that has no rule
        self.state_names: tuple[str, ...] = ()
        self.initial: Initial = 0.0
        self.joint: SharedRowStore | None = None  # the table, if it sums all workers' gradients
        self._gradient: tuple[np.ndarray, np.ndarray] | None = None
        self._staged = False

    @property
    def learning(self) -> bool:
        """Whether an optimizer holds the table, and the script has not frozen it."""
        return self.group is not None and not self.handle.stop_gradient

    def adopt(self, optimizer: Optimizer | None, group: dict[str, Any] | None) -> bool:
        """Follow the optimizer whose `group` holds the table, or none.

        Returns whether that is a change, so that the table must restart its state.
        """
        self.group = group
        if optimizer is self.optimizer and optimizer is not None:
            return False
        self.borrowed, self.state_names, self.initial = None, (), 0.0
        if optimizer is not None and group is not None:
            local = isinstance(self.lookup.table, Table)
            if local and rule_settings(optimizer, group, self.handle) is None:
                self._borrow(optimizer, group)
            else:
                rule = rule_for(optimizer, group, self.handle)
                self.state_names, self.initial = STATE[rule.kind], rule.initial
        self.optimizer, self.lookup.initial = optimizer, self.initial
        return True

    def _borrow(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        if isinstance(optimizer, LBFGS) or hasattr(optimizer, "inner_optimizer"):
            raise ConfigError(
                f"{type(optimizer).__name__} needs whole parameters, so it cannot train the sparse "
                f"table {self.lookup.table.spec.name!r}. Use an nn.Embedding with sparse=False."
            )
        self.borrowed = RowOptimizer(optimizer, group, self.handle, self.lookup.table.spec.dim)
        self.state_names, self.initial = self.borrowed.names, self.borrowed.initial

    def own_squared_norm(self) -> float:
        """Of this worker's part of the gradient."""
        return kernels.squared_norm(self._collect()[1])

    def squared_norm_later(self) -> Callable[[], float]:
        """A function that gives that of the gradient which the update will apply."""
        if self.joint is None:
            return self.own_squared_norm
        return self._stage(self.joint).staged_norm_later()

    def finish(self, scale: float | None, low: float = -np.inf, high: float = np.inf) -> None:
        """End the step: apply the gradient, scaled and clipped, or without a scale discard it."""
        rule = None
        if self.adapter:
            self.adapter.keep_changes()
        if scale is not None and self.group is not None and not self.borrowed:
            rule = rule_for(self.optimizer, self.group, self.handle)
            own = rule.scale
            rule = rule._replace(scale=scale * own, low=low * own, high=high * own)
        ids, grads = self._collect()
        if self.joint is None and scale is not None and self.lookup.counts:
            self.lookup.table.count(*self.lookup.take_counts(), self.initial)
        if self.joint is not None:
            self._stage(self.joint).commit(rule)
        elif rule:
            self.lookup.learning_table(ids).update(ids, grads, rule)
        elif scale is not None and self.borrowed and len(ids):
            assert isinstance(self.lookup.table, Table)
            grads = (grads * np.float32(scale)).clip(low, high)
            self.lookup.table.update_with(ids, grads, self.borrowed.step, self.initial)
        if self.adapter and scale is not None:
            self.adapter.stale = True
        self._forget()

    def begin_step(self) -> None:
        """Start without a gradient, and see whether the table learns in this step."""
        self._forget()
        self.lookup.frozen = not self.learning

    def _forget(self) -> None:
        self.lookup.gradients, self._gradient, self._staged = [], None, False
        self.lookup.counts = []

    def _collect(self) -> tuple[np.ndarray, np.ndarray]:
        self._gradient = self._gradient or self.lookup.take_gradient()
        return self._gradient

    def _stage(self, table: SharedRowStore) -> SharedRowStore:
        if not self._staged:
            if self.lookup.counts:
                table.stage_counts(*self.lookup.take_counts())
            table.stage(*self._collect())
            self._staged = True
        return table


def squared_norms(learners: Iterable[Learner]) -> dict[Learner, float]:
    """Of the gradient that each table's update will apply, in one request."""
    asked = {learner: learner.squared_norm_later() for learner in learners}
    return {learner: answer() for learner, answer in asked.items()}
