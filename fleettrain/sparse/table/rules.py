"""How a gradient changes the rows that it touches."""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from fleettrain.sparse.table.intrinsics import AHEAD, copy, prefetch
from fleettrain.sparse.table.kernels import INTS, MATRIX, kernel
from fleettrain.utils.jit import inline

#: For each rule, Paddle's names of the values that it keeps for every weight.
STATE = {
    "sgd": (),
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "adagrad": ("moment",),
    "adam": ("moment1", "moment2"),
    "amsgrad": ("moment1", "moment2", "moment2_max"),
    "ftrl": ("squared", "linear"),
}
_SGD, _MOMENTUM, _NESTEROV, _ADAGRAD, _ADAM, _AMSGRAD, _FTRL = range(len(STATE))


class Rule(NamedTuple):
    """One update's settings. The gradient is scaled, clipped and regularised, in that order."""

    kind: str
    lr: float
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    l1: float = 0.0
    l2: float = 0.0
    decay: float = 0.0  # AdamW's, which bypasses the moments
    beta1: float = 0.0  # the momentum too
    beta2: float = 0.0
    epsilon: float = 0.0  # FTRL's beta too
    initial: float = 0.0  # the state of a new row
    lasso: float = 0.0  # FTRL's l1 and l2, which are no part of the gradient
    ridge: float = 0.0

    def apply(
        self, weights: np.ndarray, state: np.ndarray, rows: np.ndarray, grads: np.ndarray, step: int
    ) -> None:
        """Update `rows` in place. `step` counts the table's updates from 1, as Adam's does."""
        kind, rate, epsilon = list(STATE).index(self.kind), self.lr, self.epsilon
        if kind in (_ADAM, _AMSGRAD):
            correction = math.sqrt(1 - self.beta2**step)
            rate, epsilon = rate * correction / (1 - self.beta1**step), epsilon * correction
        epsilon += rate * self.ridge
        keep = 1 - self.lr * self.decay
        shaping = (self.scale, self.low, self.high, self.l1, self.l2)
        moving = (keep, rate, self.beta1, self.beta2, epsilon, rate * self.lasso)
        settings = np.array([*shaping, *moving], np.float32)
        _apply(weights, state, rows, grads, kind, settings)


_OUT = types.float32[:, ::1]
_BLOCK = 2048  # values at a time: enough to fill vector registers, and few enough to stay in cache


@inline
def _step(kind: int, settings: np.ndarray, block: np.ndarray, size: int) -> None:
    scale, low, high, l1, l2, keep, rate, beta1, beta2, epsilon, bound = settings
    g, w, m, v, peak = block[0], block[1], block[2], block[3], block[4]
    for j in range(size):
        g[j] = min(max(g[j] * scale, low), high) + l2 * w[j]
    if l1:
        for j in range(size):
            g[j] += l1 * np.sign(w[j])
    if kind == _SGD:
        for j in range(size):
            w[j] -= rate * g[j]
    elif kind <= _NESTEROV:
        for j in range(size):
            m[j] = beta1 * m[j] + g[j]
            w[j] -= rate * (g[j] + beta1 * m[j] if kind == _NESTEROV else m[j])
    elif kind == _ADAGRAD:
        for j in range(size):
            m[j] += g[j] * g[j]
            w[j] -= rate * g[j] / (np.sqrt(m[j]) + epsilon)
    elif kind == _FTRL:
        # `m` is the paper's n, and `v` its z times the rate. A weight other than zero implies its
        # z, and taking it from there keeps a weight that was drawn, loaded or merged.
        for j in range(size):
            m[j] += g[j] * g[j]
            divisor = np.sqrt(m[j]) + epsilon
            if w[j] == 0:
                v[j] = min(max(v[j], -bound), bound) + rate * g[j]
            else:
                v[j] = -w[j] * divisor - np.sign(w[j]) * bound + rate * g[j]
            if g[j] != 0 and divisor > 0:
                w[j] = (min(max(v[j], -bound), bound) - v[j]) / divisor
    else:
        rest1, rest2 = np.float32(1) - beta1, np.float32(1) - beta2
        for j in range(size):
            m[j] = beta1 * m[j] + rest1 * g[j]
            v[j] = beta2 * v[j] + rest2 * g[j] * g[j]
        if kind == _AMSGRAD:
            for j in range(size):
                peak[j] = max(peak[j], v[j])
            v = peak
        for j in range(size):
            w[j] = keep * w[j] - rate * m[j] / (np.sqrt(v[j]) + epsilon)


@kernel(_OUT, _OUT, INTS, MATRIX, types.int64, types.float32[::1])
def _apply(
    weights: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    grads: np.ndarray,
    kind: int,
    settings: np.ndarray,
) -> None:
    """Copy a run of rows into a block, update it there, and copy it back."""
    dim = weights.shape[1]
    slots, count = state.shape[1] // dim, max(1, _BLOCK // dim)
    block = np.empty((5, count * dim), np.float32)
    for start in range(0, len(rows), count):
        run = rows[start : start + count]
        for i, row in enumerate(run):
            ahead = rows[min(start + i + AHEAD, len(rows) - 1)]
            prefetch(weights, ahead)
            prefetch(state, ahead)
            copy(block, 0, i * dim, grads, start + i, 0, dim)
            copy(block, 1, i * dim, weights, row, 0, dim)
            for k in range(slots):
                copy(block, 2 + k, i * dim, state, row, k * dim, dim)
        _step(kind, settings, block, len(run) * dim)
        for i, row in enumerate(run):
            copy(weights, row, 0, block, 1, i * dim, dim)
            for k in range(slots):
                copy(state, row, k * dim, block, 2 + k, i * dim, dim)
