"""Where the tokens of a batch are: packed without padding, or padded for a static graph."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor

from fleettrain.compat.tensors import to_numpy
from fleettrain.errors import DataError

_HIDDEN = -1e9  # added to the attention score of padding
# A further group costs a dozen operations, so it must spare this many scores for each head.
_WORTH_A_GROUP = 1024


class Tokens(Protocol):
    """Some tokens of each row. Their values have a last axis of features."""

    @property
    def lengths(self) -> np.ndarray | None:
        """How many each row has, if they lie end to end."""

    @property
    def biases(self) -> list[Tensor | None]:
        """For each group, [rows, 1, 1, length] to add to attention scores; None without padding."""

    def grouped(self, values: Tensor) -> list[Tensor]:
        """[rows, length, features] for each group of rows."""

    def ungrouped(self, groups: list[Tensor]) -> Tensor:
        """The reverse of `grouped`."""


class _Arrangement(NamedTuple):
    shapes: list[tuple[int, ...]]
    biases: list[Tensor | None]
    into: Tensor
    back: Tensor


class Groups:
    """Packed tokens, [tokens, features], which attention takes in groups of rows of like length.

    Args:
        lengths: how many tokens each row has.
        alike: the lengths that the rows are grouped by.
    """

    def __init__(self, lengths: np.ndarray, alike: np.ndarray) -> None:
        self.lengths, self._alike = lengths, alike

    @cached_property
    def _arrangement(self) -> _Arrangement:
        """Made when it is needed, which is never for the CPU's own attention."""
        lengths, shapes, biases, sources, real = self.lengths, [], [], [], []
        starts = lengths.cumsum() - lengths
        for rows in _groups(self._alike):
            places = np.arange(lengths[rows].max())
            inside = places < lengths[rows, None]
            bias = np.where(inside, 0, _HIDDEN).astype(np.float32)[:, None, None]
            shapes.append(inside.shape)
            biases.append(None if inside.all() else paddle.to_tensor(bias))
            sources.append((starts[rows, None] + places * inside).ravel())
            real.append(inside.ravel())
        source, slots = np.concatenate(sources), np.flatnonzero(np.concatenate(real))
        back = slots[np.argsort(source[slots])]
        return _Arrangement(shapes, biases, paddle.to_tensor(source), paddle.to_tensor(back))

    @property
    def biases(self) -> list[Tensor | None]:
        return self._arrangement.biases

    def grouped(self, values: Tensor) -> list[Tensor]:
        shapes, _, into, _ = self._arrangement
        parts = paddle.split(
            paddle.gather(values, into), [rows * length for rows, length in shapes]
        )
        return [part.reshape([*shape, -1]) for part, shape in zip(parts, shapes, strict=True)]

    def ungrouped(self, groups: list[Tensor]) -> Tensor:
        joined = paddle.concat([group.flatten(0, 1) for group in groups])
        return paddle.gather(joined, self._arrangement.back)


def _groups(lengths: np.ndarray) -> list[np.ndarray]:
    """Rows from the longest down, cut wherever that spares enough padding."""
    order = np.argsort(-lengths, kind="stable")
    groups, first, areas = [], 0, (lengths[order] ** 2).tolist()
    for place, area in enumerate(areas):
        spared = (areas[first] - area) * (len(areas) - place)
        if 2 * area <= areas[first] and spared >= _WORTH_A_GROUP:
            groups.append(order[first:place])
            first = place
    return [*groups, order[first:]]


class Packed:
    """The real tokens of a batch, end to end. Only attention sees any padding, and little of it.

    Attributes:
        every, first: all tokens, and the first of each row.
    """

    def __init__(self, mask: Tensor) -> None:
        real = to_numpy(mask) != 0
        real[~real.any(1), 0] = True  # a row without tokens must still give an output
        self._real, lengths = real, real.sum(1)
        self._places = paddle.to_tensor(np.flatnonzero(real))
        self._starts = paddle.to_tensor(lengths.cumsum() - lengths)
        self.every: Tokens = Groups(lengths, lengths)
        self.first: Tokens = Groups(np.ones_like(lengths), lengths)

    def take(self, padded: Tensor) -> Tensor:
        """The entries of [rows, length] for `every` token."""
        return paddle.gather(padded.flatten(), self._places)

    def firsts(self, values: Tensor) -> Tensor:
        """From the values of `every` token to those of the `first`."""
        return paddle.gather(values, self._starts)

    def padded(self, values: Tensor) -> Tensor:
        """From the values of `every` token to [rows, length, features], with zeros for padding."""
        return _spread(values, self._real)

    def at(self, values: Tensor, positions: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """`head` of the values at `positions`, [rows, count], with zeros where those are -1."""
        places = to_numpy(positions)
        wanted, (rows, length) = places >= 0, self._real.shape
        if len(places) != rows or places.max(initial=0) >= length:
            raise DataError(f"masked_positions needs {rows} rows of places below {length}, or -1")
        numbers = self._real.cumsum().reshape(rows, length) - 1
        chosen = np.take_along_axis(numbers, places * wanted, 1)[wanted].clip(0)
        # Paddle cannot differentiate through a tensor without rows.
        index = paddle.to_tensor(chosen if len(chosen) else np.zeros(1, np.int64))
        return _spread(head(paddle.gather(values, index)), wanted)


def _spread(values: Tensor, real: np.ndarray) -> Tensor:
    if not real.all():
        source = np.where(real.ravel(), real.cumsum() - 1, values.shape[0])
        values = paddle.concat([values, paddle.zeros_like(values[:1])])
        values = paddle.gather(values, paddle.to_tensor(source))
    return values.reshape([*real.shape, -1])


class Padded:
    """`Packed` for a static graph, whose shapes cannot follow a mask: [rows, length, features]."""

    def __init__(self, mask: Tensor) -> None:
        self._real = (mask != 0).astype("float32")
        self.lengths: np.ndarray | None = None
        self.biases: list[Tensor | None] = [((1 - self._real) * _HIDDEN).unsqueeze([1, 2])]
        self.every: Tokens = self
        self.first: Tokens = self

    def grouped(self, values: Tensor) -> list[Tensor]:
        return [values]

    def ungrouped(self, groups: list[Tensor]) -> Tensor:
        return groups[0]

    def take(self, padded: Tensor) -> Tensor:
        return padded

    def firsts(self, values: Tensor) -> Tensor:
        is_first = self._real * (self._real.cumsum(1) == 1).astype("float32")
        return paddle.matmul(is_first.unsqueeze(1).astype(values.dtype), values)

    def padded(self, values: Tensor) -> Tensor:
        return values * self._real.unsqueeze(2).astype(values.dtype)

    def at(self, values: Tensor, positions: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        places = (self._real * 0 + 1).cumsum(1) - 1
        chosen = positions.astype("float32").unsqueeze(2) == places.unsqueeze(1)
        output = head(paddle.matmul(chosen.astype(values.dtype), values))
        return output * (positions >= 0).unsqueeze(2).astype(output.dtype)
