"""Click-through-rate models over dense features and slots of ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor, nn

from fleettrain.cpu.fusion import chain
from fleettrain.cpu.linear import PLAIN_GAIN
from fleettrain.errors import check_counts
from fleettrain.models.ctr.features import check_shapes, click_loss, joined, mlp, widened
from fleettrain.models.embedding import SparseEmbedding


class MultiSlotCTR(nn.Layer):
    """A feed-forward network over the dense features and each slot's embedding.

    It takes `dense` as `[rows, num_dense]` and `ids` as `[rows, num_slots]` or a `Ragged`, and
    gives the logit of a click as `[rows, 1]`. The defaults fit Criteo.

    Args:
        num_slots, num_dense: the sizes of a row, which a reader has under the same names.
        embedding_dim: the length of each id's vector.
        hidden: the widths of the network's layers.
        dropout: the share of each hidden layer's outputs that training drops.
        table: options of the `SparseEmbedding`, such as `min_count`. All slots share it, so that a
            batch needs one look-up.
    """

    metrics = ["auc"]
    #: Whether each row of the table ends with the id's weight in a linear model.
    _wide = False

    def __init__(
        self,
        num_slots: int = 26,
        num_dense: int = 13,
        *,
        embedding_dim: int = 16,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.0,
        **table: Any,
    ) -> None:
        super().__init__()
        self.num_slots, self.num_dense, self.embedding_dim = num_slots, num_dense, embedding_dim
        self.embedding = SparseEmbedding(embedding_dim + self._wide, **{"per_slot": True, **table})
        self.deep = mlp([num_slots * embedding_dim + num_dense, *hidden], dropout, outputs=1)
        if self._wide and num_dense:
            zero = nn.initializer.Constant(0)
            self.wide = nn.Linear(num_dense, 1, weight_attr=zero, bias_attr=False)

    def forward(self, dense: Tensor, ids: Any) -> Tensor:
        rows = self.embedding(ids)
        check_shapes(self, dense.shape, rows.shape[:-1])
        return self._logit(dense, rows)

    def loss(self, logit: Tensor, label: Tensor) -> Tensor:
        """The binary cross-entropy."""
        return click_loss(logit, label)

    def grow(self, name: str, saved: np.ndarray, num_slots: int, num_dense: int) -> np.ndarray:
        """The weight `name` of a model with fewer slots or dense features, in this one's layout."""
        new_dense = num_dense, self.num_dense
        if name == "wide.weight":
            return widened(saved, [new_dense])
        blocks = [(num_slots * self.embedding_dim, self.num_slots * self.embedding_dim), new_dense]
        if name.startswith("cross."):
            return widened(saved, blocks, axes=range(saved.ndim))
        return widened(saved, blocks) if name == "deep.0.weight" else saved

    def _logit(self, dense: Tensor, rows: Tensor) -> Tensor:
        return self.deep(joined(rows, dense))


class WideDeep(MultiSlotCTR):
    """`MultiSlotCTR` plus a linear model over the same features (Cheng et al., 2016)."""

    _wide = True

    def _logit(self, dense: Tensor, rows: Tensor) -> Tensor:
        vectors, weights = rows.split([self.embedding_dim, 1], axis=2)
        logit = self._vector_logit(dense, vectors) + weights.sum(1)
        return logit + self.wide(dense) if self.num_dense else logit

    def _vector_logit(self, dense: Tensor, vectors: Tensor) -> Tensor:
        return super()._logit(dense, vectors)


class DeepFM(WideDeep):
    """`WideDeep` plus the inner products of all pairs of slots (Guo et al., 2017)."""

    def _vector_logit(self, dense: Tensor, vectors: Tensor) -> Tensor:
        total, flat = vectors.sum(1), vectors.flatten(1)
        pairs = (total * total).sum(1, keepdim=True) - (flat * flat).sum(1, keepdim=True)
        return super()._vector_logit(dense, vectors) + 0.5 * pairs


class DCN(MultiSlotCTR):
    """`MultiSlotCTR` on top of a cross network: the stacked DCN V2 (Wang et al., 2021).

    Args:
        cross_layers: each raises the degree of the features' products by one.
        options: those of `MultiSlotCTR`.
    """

    def __init__(
        self, num_slots: int = 26, num_dense: int = 13, *, cross_layers: int = 3, **options: Any
    ) -> None:
        super().__init__(num_slots, num_dense, **options)
        check_counts(cross_layers=cross_layers)
        width = num_slots * self.embedding_dim + num_dense
        self.cross = nn.LayerList([nn.Linear(width, width) for _ in range(cross_layers)])

    def _logit(self, dense: Tensor, rows: Tensor) -> Tensor:
        crossed = features = joined(rows, dense)
        for layer in self.cross:
            crossed = features * chain(crossed, [layer], PLAIN_GAIN) + crossed
        return self.deep(crossed)
