"""Attention over a user's history."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError
from fleettrain.models.ctr.features import (
    check_shapes,
    click_loss,
    joined,
    mlp,
    name_list,
    place_of,
    widened,
)
from fleettrain.models.embedding import SparseEmbedding


class DIN(nn.Layer):
    """Weighs each item of a history by how it relates to the candidate (Zhou et al., 2018).

    Other slots are summed. It gives the logit of a click as `[rows, 1]`.

    Args:
        slots: the names of the slots, in the order of `ids`: a reader's `slots`.
        num_dense, embedding_dim, hidden, dropout, table: as for `MultiSlotCTR`.
        histories: for each history's slot, the candidate's. Give `Tabular` the same dict as
            `share_ids`, so that an item has one vector in both.
        attention: the widths of the layers that weigh an item.

    Example:
        >>> pairs = {"seen": "item"}
        >>> data = Tabular("log.csv", "click", categorical="item", lists="seen", share_ids=pairs)
        >>> Trainer(DIN(data.slots, data.num_dense, histories=pairs)).fit(data)
    """

    metrics = ["auc"]

    def __init__(
        self,
        slots: Sequence[str],
        num_dense: int,
        histories: Mapping[str, str],
        *,
        embedding_dim: int = 16,
        hidden: Sequence[int] = (200, 80),
        attention: Sequence[int] = (36,),
        dropout: float = 0.0,
        **table: Any,
    ) -> None:
        super().__init__()
        slots = name_list("slots", slots)
        if not histories or not isinstance(histories, Mapping):
            raise ConfigError('histories= names each history\'s candidate, as in {"seen": "item"}')
        self.num_slots, self.num_dense, self.embedding_dim = len(slots), num_dense, embedding_dim
        self.pairs = {
            pair[0]: [place_of("histories", name, slots) for name in pair]
            for pair in histories.items()
        }
        self.others = [slot for slot, name in enumerate(slots) if name not in histories]
        if any(candidate not in self.others for _, candidate in self.pairs.values()):
            raise ConfigError(
                "a candidate in histories= cannot be a history itself. Name a slot with one value"
            )
        self.embedding = SparseEmbedding(embedding_dim, pooling=None, **table)
        sizes = [4 * embedding_dim, *attention]
        self.attention = nn.LayerDict({name: mlp(sizes, 0.0, outputs=1) for name in histories})
        self.deep = mlp([len(slots) * embedding_dim + num_dense, *hidden], dropout, outputs=1)

    def forward(self, dense: Tensor, ids: Ragged) -> Tensor:
        if not isinstance(ids, Ragged):
            raise DataError("DIN takes its ids as a Ragged: name the histories in Tabular's lists=")
        check_shapes(self, dense.shape, ids.lengths.shape)
        others = self.embedding(ids.pick(self.others)).sum(2).unbind(1)
        vectors = {slot: others[index] for index, slot in enumerate(self.others)}
        for name, (history, candidate) in list(self.pairs.items()):
            items = self.embedding(ids.pick(history))  # padding is zeros, and so adds nothing
            wanted = vectors[candidate].unsqueeze(1) + paddle.zeros_like(items)
            both = paddle.concat([items, wanted, items - wanted, items * wanted], 2)
            vectors[history] = (self.attention[name](both) * items).sum(1)
        rows = paddle.stack([vectors[slot] for slot in range(self.num_slots)], 1)
        return self.deep(joined(rows, dense))

    def loss(self, logit: Tensor, label: Tensor) -> Tensor:
        """The binary cross-entropy."""
        return click_loss(logit, label)

    def grow(self, name: str, saved: np.ndarray, num_slots: int, num_dense: int) -> np.ndarray:
        """The weight `name` of a model with fewer slots or dense features, in this one's layout."""
        dim = self.embedding_dim
        blocks = [(num_slots * dim, self.num_slots * dim), (num_dense, self.num_dense)]
        return widened(saved, blocks) if name == "deep.0.weight" else saved
