"""Finding the sparse layers of a model, without loading the code that trains them."""

from typing import TYPE_CHECKING, Any

import xxhash
from paddle import Tensor, nn

from fleettrain.compat.embedding import is_sparse_embedding
from fleettrain.compat.reading import number
from fleettrain.errors import CheckpointError

if TYPE_CHECKING:  # a model without tables must not load numba
    from fleettrain.sparse.training.lookup import Lookup


class TableLayer(nn.Layer):
    """A layer whose weights are in a table."""

    lookup: "Lookup"
    #: A parameter that stands for the table in the optimizer's lists, and has no other effect.
    #: Training sets it to 1.
    handle: Tensor

    #: Whether the layer was built frozen, so that its rows can only come from a load.
    built_frozen = False

    def settings(self) -> dict[str, Any]:
        """The arguments that decide what a row means. A save records them, and a load checks."""
        raise NotImplementedError

    def check_filled(self) -> None:
        """Refuse to answer from an empty table when the model's other weights are trained."""
        if not self.lookup.filled and number(self.handle):
            raise CheckpointError(
                "This model was given trained weights without its sparse tables, which a "
                "state_dict does not hold. Use trainer.save and trainer.load."
            )


def sparse_layers(model: nn.Layer) -> dict[str, nn.Layer]:
    """Each `SparseEmbedding` and `nn.Embedding(sparse=True)`, by its path in the model."""
    return {
        name: layer
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(layer, TableLayer) or is_sparse_embedding(layer)
    }


def table_digest(model: nn.Layer) -> str:
    """A digest of the rows that the model's `state_dict` does not hold, or "" if there are none.

    It is the same wherever the tables live. Each shard reads its rows once, and sends none.
    """
    layers = sparse_layers(model).items()
    sums = [(n, each.lookup.table.checksum()) for n, each in layers if isinstance(each, TableLayer)]
    return xxhash.xxh3_64_hexdigest(repr(sums).encode()) if sums else ""
