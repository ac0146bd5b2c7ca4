"""Slots whose rows differ in length."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError
from fleettrain.models.embedding import SparseEmbedding
from fleettrain.sparse.training.lookup import as_ids


class SlotEmbedding(nn.Layer):
    """An embedding in which each slot has its own dimension.

    The slots of one dimension share a `SparseEmbedding`, so no row is longer than it has to be.

    Args:
        dims: the length of a row in each slot.
        **table: for each `SparseEmbedding`. `per_slot` is on unless it is given.

    Attributes:
        tables: the layers, by `str(dim)`.
        width: the sum of `dims`.

    Example:
        >>> SlotEmbedding([16, 4, 4])(paddle.to_tensor([[7, 1, 2], [8, 1, 3]])).shape
        [2, 24]
    """

    def __init__(self, dims: Sequence[int], **table: Any) -> None:
        super().__init__()
        self.dims = [int(dim) for dim in dims]
        if not self.dims:
            raise ConfigError(
                "SlotEmbedding needs a dimension for each slot, and got none. "
                "Give a list, such as [16, 4]."
            )
        if table.get("pooling", "sum") is None:
            raise ConfigError(
                "SlotEmbedding gives one vector for each slot, so it must pool. Give a history "
                "a SparseEmbedding(pooling=None) of its own."
            )
        self.width = sum(self.dims)
        self._slots = {d: [s for s, own in enumerate(self.dims) if own == d] for d in self.dims}
        options = {"per_slot": True, **table}
        self.tables = nn.LayerDict({str(d): SparseEmbedding(d, **options) for d in self._slots})

    @paddle.jit.not_to_static
    def forward(self, ids: Tensor | Ragged) -> Tensor:
        """The slots' vectors end to end, as `[rows, width]`.

        Args:
            ids: `[rows, slots]`, or a `Ragged` with lengths of that shape.
        """
        shape = list((ids.lengths if isinstance(ids, Ragged) else ids).shape[1:])
        if shape != [len(self.dims)]:
            raise DataError(
                f"SlotEmbedding was built for {len(self.dims)} slots, but a row has the shape "
                f"{shape}. Give it one dimension for each slot."
            )
        vectors: dict[int, Tensor] = {}
        for dim, slots in self._slots.items():
            rows = self.tables[str(dim)](_pick(ids, slots))
            vectors.update(zip(slots, rows.unbind(1), strict=True))
        return paddle.concat([vectors[slot] for slot in range(len(self.dims))], 1)


def _pick(ids: Any, slots: list[int]) -> Any:
    if isinstance(ids, Ragged):
        return ids.pick(slots)
    if paddle.in_dynamic_mode():
        return as_ids(ids)[:, slots]
    return paddle.stack([ids[:, slot] for slot in slots], 1)
