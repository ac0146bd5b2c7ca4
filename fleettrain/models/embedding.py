"""An embedding for any 64-bit id."""

from typing import Any

import numpy as np
import paddle

from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError, suggest
from fleettrain.sparse.table.table import Spec
from fleettrain.sparse.training.detect import TableLayer
from fleettrain.sparse.training.lookup import Lookup, as_ids

_POOLINGS = ("sum", "mean")


class SparseEmbedding(TableLayer):
    """An embedding that needs no vocabulary: it gains a row for each id that training sees.

    Ids of any shape give `[*shape, dim]`. A `Ragged` is pooled by slot into
    `[*lengths.shape, dim]`. Outside training, an id without a row gives zeros.

    Args:
        dim: the length of a row.
        pooling: "sum" or "mean", over the ids of a ragged slot. An empty slot gives zeros.
        per_slot: whether equal ids in different slots (the last axis) get different rows.
        padding_idx: an id that gives zeros, gets no row and does not count towards a mean.
        init_scale: first values are uniform within this distance of zero.
        max_bytes: the most that one process may hold of the table. By default, the tables of a
            process share 80% of the machine's memory.
        weight_attr: a `ParamAttr` with the table's learning-rate factor or regularizer.
    """

    def __init__(
        self,
        dim: int,
        *,
        pooling: str = "sum",
        per_slot: bool = False,
        padding_idx: int | None = None,
        init_scale: float = 0.01,
        max_bytes: int | None = None,
        weight_attr: paddle.ParamAttr | None = None,
    ) -> None:
        super().__init__()
        if pooling not in _POOLINGS:
            raise ConfigError(f"Unknown pooling {pooling!r}. {suggest(pooling, _POOLINGS)}")
        self.dim, self.pooling, self.per_slot = dim, pooling, per_slot
        self.padding_idx = None if padding_idx is None else int(as_ids(padding_idx))
        limit = None if max_bytes is None else int(max_bytes)
        self.lookup = Lookup(Spec(int(dim), init_scale=float(init_scale), max_bytes=limit))
        zero = paddle.nn.initializer.Constant(0)
        self.handle = self.create_parameter([1], weight_attr, "float32", default_initializer=zero)

    def forward(self, ids: Any) -> paddle.Tensor:
        self.check_filled()
        outputs = None
        if isinstance(ids, Ragged):
            flat, lengths = as_ids(ids.ids).reshape(-1), as_ids(ids.lengths, "lengths")
            if lengths.sum() != len(flat) or ((lengths < 0) | (lengths > len(flat))).any():
                raise DataError(f"A Ragged's lengths do not add up to its {len(flat)} ids.")
            shape, outputs = lengths.shape, np.repeat(np.arange(lengths.size), lengths.reshape(-1))
        else:
            array = as_ids(ids)
            shape, flat = array.shape, array.reshape(-1)
        used = None if self.padding_idx is None else flat != self.padding_idx
        if self.per_slot and len(shape) > 1:
            salts = np.broadcast_to(self.salts(shape[-1]), shape).reshape(-1)
            flat = flat ^ (salts if outputs is None else salts[outputs])
        mean = outputs is not None and self.pooling == "mean"
        return self.lookup(flat, shape, self.training, outputs=outputs, used=used, mean=mean)

    @staticmethod
    def salts(slots: int) -> np.ndarray:
        """With `per_slot`, the table knows an id of slot `s` as `id ^ salts(slots)[s]`."""
        return (np.arange(slots, dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)).view(np.int64)

    @property
    def num_rows(self) -> int:
        return len(self.lookup.table)

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The whole table, gathered in this process: its ids in ascending order, and weights."""
        parts = [(np.empty(0, np.int64), np.empty((0, self.dim), np.float32))]
        parts += [(rows.ids, rows.weights) for rows in self.lookup.table.chunks()]
        ids, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(ids)
        return ids[order], weights[order]

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        """Drop rows with fewer than `min_count` updates, or with none in the last `max_age`.

        In a job, call it on every worker at the same step.
        """
        self.lookup.table.prune(min_count, max_age)

    def extra_repr(self) -> str:
        return f"{self.dim}, pooling={self.pooling!r}"
