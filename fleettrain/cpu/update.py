"""Clipping, weight decay and the optimizer's step in one sweep over memory, on all threads."""

import math
from array import array
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer import Momentum, Optimizer

from fleettrain.compat.optimizers import plain
from fleettrain.compat.tensors import all_finite
from fleettrain.cpu import rules
from fleettrain.cpu.kernel import Kernel

#: A smaller model gains less than the kernels take to load.
FEWEST_WEIGHTS = 2**17
_BLOCK = 2**14
_squares, _adam, _powers, _momentum = (
    Kernel("update", name, light=True) for name in ("squares", "adam", "powers", "momentum")
)


def fused_update(
    optimizer: Optimizer, parameters: list[Tensor], gradients: list[Tensor]
) -> "FusedUpdate | None":
    """What stands in for `optimizer.step()` on these parameters, if our kernels can."""
    if sum(math.prod(each.shape) for each in parameters) < FEWEST_WEIGHTS:
        return None
    if not rules.applies(*parameters, *gradients) or plain.l2_decay(optimizer) is None:
        return None
    if not (moved := plain.moved_by(optimizer, parameters, gradients)):
        return None
    fits = all(
        rules.applies(*each.state)
        and all(t.is_contiguous() for t in (each.parameter, *each.state))
        and all(t.shape == each.parameter.shape for t in each.state[:2])
        for each in moved
    )
    return FusedUpdate(optimizer, moved) if fits else None


class FusedUpdate:
    """Called with the gradients of the `moved` parameters, in their order."""

    def __init__(self, optimizer: Optimizer, moved: list[plain.Moved]) -> None:
        self._optimizer, self._parameters = optimizer, [each.parameter for each in moved]
        self._tensors = [tensor for each in moved for tensor in (each.parameter, *each.state)]
        self._forms = _forms(self._parameters)
        pieces = [
            (number, start, min(_BLOCK, size - start))
            for number, size in enumerate(math.prod(each.shape) for each in self._parameters)
            for start in range(0, size, _BLOCK)
        ]
        self._pieces = array("q", chain.from_iterable(pieces))
        self._factors = array("f", [n for m in moved for n in (m.speed, m.clipped, m.decayed)])
        self._clipped = [moved[number].clipped for number, _, _ in pieces]

    def __call__(self, gradients: list[Tensor]) -> None:
        optimizer, scale = self._optimizer, 1.0
        if _forms(self._parameters) != self._forms:  # a callback has given one another layout
            return optimizer.step()
        by_norm = type(clip := plain.clip_of(optimizer)) is paddle.nn.ClipGradByGlobalNorm
        if clip and not by_norm:
            with paddle.no_grad():
                gradients = [
                    g for _, g in clip(list(zip(self._parameters, gradients, strict=True)))
                ]
        if _forms(gradients) != self._forms:  # as a hook may leave them
            pairs = zip(gradients, self._parameters, strict=True)
            gradients = [rules.contiguous(g.astype(p.dtype).reshape(p.shape)) for g, p in pairs]
        if by_norm:
            norm = math.sqrt(sum(compress(self._squares(gradients), self._clipped)))
            scale = clip.clip_norm / norm if norm > clip.clip_norm else 1.0
        # Read at each step, since loading a value may give a tensor other memory.
        tables = self._pieces, _addresses(gradients), _addresses(self._tensors), self._factors
        given = *map(_address, tables), scale, plain.l2_decay(optimizer) or 0.0, optimizer.get_lr()
        if type(optimizer) is Momentum:
            _momentum(len(self._clipped), *given, *plain.momentum_settings(optimizer))
        else:
            _adam(len(self._clipped), *given, *(settings := plain.adam_settings(optimizer)))
            _powers(1, len(gradients), _address(tables[2]), *settings[:2])

    def all_finite(self, gradients: list[Tensor]) -> bool:
        """Whether the dense ones of any gradients are free of NaN and infinity."""
        if _forms(gradients) != self._forms:
            return all_finite(gradients)
        return math.isfinite(sum(self._squares(gradients)))

    def _squares(self, gradients: list[Tensor]) -> Sequence[float]:
        sums, addresses = array("f", [0]) * len(self._clipped), _addresses(gradients)
        _squares(len(sums), _address(self._pieces), _address(addresses), _address(sums))
        return sums


def _forms(tensors: list[Tensor]) -> list[Any]:
    return [
        each.is_dense() and each.is_contiguous() and (each.shape, each.dtype) for each in tensors
    ]


def _addresses(tensors: list[Tensor]) -> array:
    return array("q", [each.data_ptr() for each in tensors])


def _address(table: array) -> int:
    return table.buffer_info()[0]
