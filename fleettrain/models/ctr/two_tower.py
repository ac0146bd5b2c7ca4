"""A vector for the user and one for the item, for retrieval."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor, nn

from fleettrain.core.gathering import all_gather
from fleettrain.errors import ConfigError, DataError, check_counts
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


class TwoTower(nn.Layer):
    """Scores a row by the cosine of a vector from the user's columns and one from the item's.

    It gives a dict: "score" as `[rows, 1]`, and the unit vectors "user" and "item".

    Args:
        slots: the names of the slots, in the order of `ids`: a reader's `slots`.
        numeric: the names of the columns of `dense`, in their order.
        user: the slots and numeric columns of the user's tower. The others are the item's.
        negatives: "labels" learns the score as the logit of the label. "batch" learns to pick each
            row's item among those of the whole batch, over all ranks. A label then marks the rows
            to learn from; for data without one, pass `Trainer(labels=0)`.
        dim: the length of the towers' vectors.
        temperature: the cosine is divided by it.
        embedding_dim, hidden, dropout, table: as for `MultiSlotCTR`.

    Example:
        >>> data = Tabular("log.csv", "click", numeric="price", categorical=["user", "item"])
        >>> Trainer(TwoTower(data.slots, ["price"], user=["user"])).fit(data)
    """

    def __init__(
        self,
        slots: Sequence[str],
        numeric: Sequence[str] = (),
        *,
        user: Sequence[str],
        negatives: Literal["labels", "batch"] = "labels",
        dim: int = 32,
        temperature: float = 0.2,
        embedding_dim: int = 16,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.0,
        **table: Any,
    ) -> None:
        super().__init__()
        check_counts(dim=dim)
        if negatives not in ("labels", "batch"):
            raise ConfigError(f"negatives must be 'labels' or 'batch', not {negatives!r}")
        if not temperature > 0:
            raise ConfigError(f"temperature must be above 0, not {temperature!r}")
        slots, numeric = name_list("slots", slots), name_list("numeric", numeric)
        user = name_list("user", user)
        for name in user:
            place_of("user", name, slots + numeric)
        if not user or set(user) == {*slots, *numeric}:
            raise ConfigError("each tower needs a column: name some in user=, but not all")
        self.num_slots, self.num_dense, self.temperature = len(slots), len(numeric), temperature
        self.embedding_dim, self.in_batch = embedding_dim, negatives == "batch"
        self.metrics = [] if self.in_batch else ["auc"]
        self.embedding = SparseEmbedding(embedding_dim, **{"per_slot": True, **table})
        # For each feature, whether it is the user's.
        self._owners = np.array([n in user for n in [*np.repeat(slots, embedding_dim), *numeric]])
        self.user = _Tower(np.flatnonzero(self._owners), hidden, dropout, dim)
        self.item = _Tower(np.flatnonzero(~self._owners), hidden, dropout, dim)
        self.bias = 0.0 if self.in_batch else self.create_parameter([1], is_bias=True)

    def forward(self, dense: Tensor, ids: Any) -> dict[str, Tensor]:
        rows = self.embedding(ids)
        check_shapes(self, dense.shape, rows.shape[:-1])
        features = joined(rows, dense)
        user, item = self.user(features), self.item(features)
        score = (user * item).sum(1, keepdim=True) / self.temperature + self.bias
        return {"score": score, "user": user, "item": item}

    def loss(self, output: dict[str, Tensor], label: Tensor | None = None) -> Tensor:
        """The binary cross-entropy of the score, or the cross-entropy among the batch's items."""
        if not self.in_batch:
            if label is None:
                raise DataError("TwoTower needs a label, or negatives='batch'")
            return click_loss(output["score"], label)
        scores = output["user"] @ all_gather(output["item"]).T / self.temperature
        losses = scores.logsumexp(1, keepdim=True) - output["score"]
        return (
            losses if label is None else losses * label.astype(losses.dtype).reshape([-1, 1])
        ).mean()

    def grow(self, name: str, saved: np.ndarray, num_slots: int, num_dense: int) -> np.ndarray:
        """The weight `name` of a model with fewer slots or dense features, in this one's layout."""
        if name not in ("user.layers.0.weight", "item.layers.0.weight"):
            return saved
        own = self._owners == name.startswith("user")
        vectors, dense = np.split(own, [self.num_slots * self.embedding_dim])
        before = vectors[: num_slots * self.embedding_dim].sum(), dense[:num_dense].sum()
        return widened(saved, [(before[0], vectors.sum()), (before[1], dense.sum())])


class _Tower(nn.Layer):
    def __init__(self, places: np.ndarray, hidden: Sequence[int], dropout: float, dim: int) -> None:
        super().__init__()
        self.register_buffer("places", paddle.to_tensor(places), persistable=False)
        self.layers = mlp([len(places), *hidden], dropout, outputs=dim)
        # Unknown ids give zeros, and a vector of zeros has no direction.
        nn.initializer.Uniform(-0.01, 0.01)(self.layers[-1].bias)

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(self.layers(features.index_select(self.places, 1)))
