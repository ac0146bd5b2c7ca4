"""Finding the sparse layers of a model, without loading the code that trains them."""

from typing import TYPE_CHECKING

from paddle import Tensor, nn

from fleettrain.compat.embedding import is_sparse_embedding
from fleettrain.errors import CheckpointError

if TYPE_CHECKING:
    from fleettrain.sparse.training.lookup import Lookup


class TableLayer(nn.Layer):
    """A layer whose weights are in a table."""

    lookup: "Lookup"
    #: A parameter that stands for the table in the optimizer's lists, and has no other effect.
    #: Training sets it to 1.
    handle: Tensor

    def check_filled(self) -> None:
        if not self.lookup.filled and self.handle.item():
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
