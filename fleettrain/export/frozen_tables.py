"""A `SparseEmbedding` as ordinary operations, which a static graph can hold."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fleettrain.compat.jit import release
from fleettrain.compat.tensors import wrap
from fleettrain.core.ragged import Ragged
from fleettrain.models.embedding import SparseEmbedding
from fleettrain.utils.patching import patched


class FrozenTable(nn.Layer):
    """A copy of the layer's rows, which a binary search finds by their ids."""

    def __init__(self, layer: SparseEmbedding) -> None:
        super().__init__()
        layer.check_filled()
        self.dim, self.mean = layer.dim, layer.pooling == "mean"
        self.per_slot, self.padded = layer.per_slot, layer.padding_idx is not None
        self.pooled = layer.pooling is not None
        ids, weights = layer.rows()
        # A last row of zeros, whose key no id exceeds, answers for every id without a row. The two
        # numbers are buffers because Paddle passes a graph's constants through floats.
        buffers = {
            "keys": np.append(ids, np.iinfo(np.int64).max),
            "weights": np.pad(weights, [(0, 1), (0, 0)]),
            "padding": np.array([layer.padding_idx or 0], np.int64),
            "salt": layer.salts(2)[1:],  # each slot's is a multiple of it
        }
        for name, value in buffers.items():
            self.register_buffer(name, wrap(value))

    @paddle.jit.not_to_static
    def forward(self, ids: Any) -> Tensor:
        if not isinstance(ids, Ragged):
            flat = ids.astype("int64").reshape([-1])
            rows, _ = self._look_up(flat, paddle.arange(_length(flat)), ids)
            return self._shaped(rows, ids)
        if not self.pooled:
            grid = ids.padded()
            flat, longest = grid.reshape([-1]), paddle.shape(grid)[-1].astype("int64")
            rows, _ = self._look_up(flat, paddle.arange(_length(flat)) // longest, ids.lengths)
            return self._shaped(rows * ids.mask().astype("float32").reshape([-1, 1]), grid)
        # One more id, with an output of its own, keeps tensors from being empty.
        flat = paddle.concat([ids.ids.astype("int64").reshape([-1]), self.padding])
        ends = ids.lengths.astype("int64").reshape([-1]).cumsum(0)
        outputs = paddle.searchsorted(ends, paddle.arange(_length(flat)), right=True)
        rows, used = self._look_up(flat, outputs, ids.lengths)
        zeros = paddle.zeros([_length(ends) + 1, self.dim], "float32")
        pooled = paddle.scatter_nd_add(zeros, outputs.unsqueeze(1), rows)
        if self.mean:
            sizes = paddle.scatter_nd_add(zeros[:, :1], outputs.unsqueeze(1), used)
            pooled = pooled / sizes.clip(min=1)
        return self._shaped(pooled[:-1], ids.lengths)

    @paddle.jit.not_to_static
    def mask(self, ids: Any) -> Tensor:
        if isinstance(ids, Ragged):
            ids, mask = ids.padded(), ids.mask()
        else:
            ids, mask = ids.astype("int64"), paddle.ones_like(ids, "bool")
        return paddle.logical_and(mask, ids != self.padding) if self.padded else mask

    def _look_up(self, flat: Tensor, outputs: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row, and whether it is not padding. `outputs` are its places in `grid`."""
        used = flat != self.padding if self.padded else paddle.ones_like(flat, "bool")
        if self.per_slot and len(grid.shape) > 1:
            slots = paddle.shape(grid)[-1].astype("int64")
            flat = paddle.bitwise_xor(flat, outputs % slots * self.salt)
        places = paddle.searchsorted(self.keys, flat)
        found = (paddle.gather(self.keys, places) == flat).astype("int64") * used.astype("int64")
        last = _length(self.keys) - 1
        rows = paddle.gather(self.weights, last + (places - last) * found)
        return rows, used.astype("float32").unsqueeze(1)

    def _shaped(self, rows: Tensor, grid: Tensor) -> Tensor:
        sizes = [paddle.shape(grid)[i] if n < 0 else n for i, n in enumerate(grid.shape)]
        return rows.reshape([*sizes, self.dim])


def _length(vector: Tensor) -> Tensor:
    return paddle.shape(vector)[0].astype("int64")


@paddle.jit.not_to_static
def _forward(layer: SparseEmbedding, ids: Any) -> Tensor:
    return layer.frozen_table(ids)


@paddle.jit.not_to_static
def _mask(layer: SparseEmbedding, ids: Any) -> Tensor:
    return layer.frozen_table.mask(ids)


@contextmanager
def frozen_tables(model: nn.Layer) -> Iterator[None]:
    """Let each `SparseEmbedding` in `model` answer from a `FrozenTable`."""
    with ExitStack() as stack:
        for layer in model.sublayers(include_self=True):
            if isinstance(layer, SparseEmbedding):
                layer.frozen_table = FrozenTable(layer)
                stack.callback(release, layer.frozen_table)
                stack.callback(delattr, layer, "frozen_table")
        # On the class, so that a subclass keeps its own forward.
        stack.enter_context(patched(SparseEmbedding, "forward", _forward))
        stack.enter_context(patched(SparseEmbedding, "mask", _mask))
        yield
