"""Hand-written Paddle loops, the peers of what `paddle.Model` cannot run. None has a metric."""

import numpy as np
import paddle
from paddle import nn

from fleettrain.data import Ragged
from fleettrain.utils import tree

BUCKETS = 1 << 18


def tensors(batch):
    return tree.map_leaves(lambda x: paddle.to_tensor(x) if isinstance(x, np.ndarray) else x, batch)


def adam(parameters):
    """The tables' optimizer and the rest's, each in its fastest mode."""
    tables = [p for p in parameters if p.shape[0] == BUCKETS]
    rest = [p for p in parameters if p.shape[0] != BUCKETS]
    return [
        *([paddle.optimizer.Adam(parameters=tables, lazy_mode=True)] if tables else []),
        paddle.optimizer.Adam(parameters=rest, use_multi_tensor=True),
    ]


def update(loss, optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)


def fit(model, loss_of, batches, optimizers=None):
    model.train()
    optimizers = optimizers or adam(model.parameters())
    for batch in batches:
        update(loss_of(tensors(batch)), optimizers)


def predict(model, output_of, batches):
    """Yields each batch's output on the host."""
    model.eval()
    for batch in batches:
        with paddle.no_grad():
            output = output_of(tensors(batch))
        yield tree.map_leaves(paddle.Tensor.numpy, output)


def slices(arrays, size):
    for start in range(0, len(arrays[0]), size):
        yield tuple(array[start : start + size] for array in arrays)


class HashedEmbedding(nn.Layer):
    """Stands in for a model's `SparseEmbedding`, on a table of fixed size."""

    def __init__(self, original):
        super().__init__()
        self.table = nn.Embedding(BUCKETS, original.dim, sparse=True)
        self.pooled = original.pooling is not None

    def forward(self, ids):
        if not isinstance(ids, Ragged):
            return self.table(ids % BUCKETS)
        if not self.pooled:
            mask = ids.mask().astype("float32").unsqueeze(-1)
            return self.table(ids.padded() % BUCKETS) * mask
        lengths = ids.lengths.numpy()
        # A last id of 0 closes the segments.
        segments = paddle.to_tensor(np.repeat(np.arange(lengths.size + 1), np.append(lengths, 1)))
        rows = self.table(paddle.to_tensor(np.append(ids.ids.numpy() % BUCKETS, 0)))
        return paddle.geometric.segment_sum(rows, segments)[:-1].reshape([*lengths.shape, -1])
