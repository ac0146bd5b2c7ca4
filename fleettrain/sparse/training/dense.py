"""Dense parameters on servers, cut into blocks that are the rows of a table."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import paddle

from fleettrain.compat import tensors
from fleettrain.compat.reading import number
from fleettrain.sparse.table.protocol import Rows, SharedRowStore, Spec
from fleettrain.sparse.table.rules import STATE, Rule

BLOCK = 512
_LONG_AGO = 1 << 30  # steps after which Adam's corrections have vanished


class Blocks:
    """Some parameters, by their paths. Blocks spread over the servers as any rows do."""

    def __init__(
        self, parameters: dict[str, paddle.Tensor], open_remote: Callable[[Spec], SharedRowStore]
    ) -> None:
        self.parameters = parameters
        self.table = open_remote(Spec(BLOCK, f"blocks of {next(iter(parameters))}"))
        counts = [math.ceil(math.prod(p.shape) / BLOCK) for p in parameters.values()]
        self._owners = np.repeat(np.arange(len(counts)), counts)
        self._starts = BLOCK * np.cumsum([0, *counts[:-1]])
        self.ids = self.table.by_shard(np.arange(len(self._owners)))
        self._buffer = np.zeros((len(self.ids), BLOCK), np.float32)
        self._seen = self._buffer  # the weights that the last pull brought
        self._usage = np.zeros((len(self.ids), 2), np.uint32)

    def upload(self, rule: Rule | None, slots: dict[str, dict[str, np.ndarray]]) -> None:
        """Send the parameters' values, and the optimizer's `slots` for them, by path and name."""
        names, initial = (STATE[rule.kind], rule.initial) if rule else ((), 0.0)
        if not any(slots.get(path) for path in self.parameters):
            self.table.restart(len(names), initial)
            return self.table.assign(self.ids, self._weights(), initial)
        state = np.full((len(self.ids), len(names), BLOCK), initial, np.float32)
        steps = 0
        for index, name in enumerate(names):
            column = state[:, index].copy()
            for path, view in self._views(column):
                if name in slots.get(path, ()):
                    view[...] = slots[path][name]
            state[:, index] = column
        for own in (slots.get(path, {}) for path in self.parameters):
            if rule and "beta2_pow_acc" in own and rule.beta2 > 0:
                power = number(own["beta2_pow_acc"])
                steps = round(math.log(power, rule.beta2)) - 1 if power else _LONG_AGO
        self.table.restart(len(names), steps=steps)
        flat = state.reshape(len(self.ids), -1)
        self.table.write(Rows(self.ids, self._weights(), flat, np.zeros_like(self._usage)))

    def slots(self, rule: Rule) -> dict[str, dict[str, np.ndarray]]:
        """The servers' optimizer state, as Paddle's optimizer would keep it."""
        state, steps = self.table.export(self.ids).state, self.table.status().steps
        slots: dict[str, dict[str, np.ndarray]] = {path: {} for path in self.parameters}
        for index, name in enumerate(STATE[rule.kind]):
            for path, view in self._views(state[:, index * BLOCK : (index + 1) * BLOCK].copy()):
                slots[path][name] = view
        for own in slots.values() if "moment2" in STATE[rule.kind] else ():
            own["beta1_pow_acc"] = np.array([rule.beta1 ** (steps + 1)], np.float32)
            own["beta2_pow_acc"] = np.array([rule.beta2 ** (steps + 1)], np.float32)
        return slots

    def push(self, gradients: list[paddle.Tensor | None], rule: Rule, compensation: float) -> None:
        """Queue an update. A parameter whose gradient is None is left alone."""
        for (_, view), found in zip(self._views(self._buffer), gradients, strict=True):
            if found is not None:
                view[...] = tensors.view(found)
        present = np.array([found is not None for found in gradients])
        rows = slice(None) if present.all() else present[self._owners]
        ids, grads = self.ids[rows], self._buffer[rows]
        if compensation:
            self.table.compensate(ids, grads, self._seen[rows], rule, compensation)
        else:
            self.table.update(ids, grads, rule)

    def merge(self) -> None:
        """Queue what has changed here since the last `pull(with_usage=True)`."""
        change = self._weights()
        change -= self._seen
        if change.any():
            self.table.merge(Rows(self.ids, change, change[:, :0], self._usage), 0)

    def pull(self, with_usage: bool = False) -> None:
        """Set the parameters to the servers' values. `with_usage` prepares for a `merge`."""
        if with_usage:
            _, self._seen, _, self._usage = self.table.export(self.ids)
        else:
            self._seen = self.table.read(self.ids)
        for path, view in self._views(self._seen):
            tensors.assign(self.parameters[path], view)

    def _weights(self) -> np.ndarray:
        weights = np.zeros_like(self._buffer)
        for path, view in self._views(weights):
            view[...] = tensors.view(self.parameters[path])
        return weights

    def _views(self, blocks: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each parameter's part of a matrix of blocks, in its shape."""
        flat = blocks.reshape(-1)
        for (path, parameter), start in zip(self.parameters.items(), self._starts, strict=True):
            yield path, flat[start : start + math.prod(parameter.shape)].reshape(parameter.shape)
