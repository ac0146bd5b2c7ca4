"""Word vectors."""

import paddle
from paddle import Tensor, nn

from fleettrain.core.recipe import Schedule
from fleettrain.models.embedding import SparseEmbedding


class Word2Vec(nn.Layer):
    """Skip-gram with negative sampling (Mikolov et al., 2013).

    A row is a word's id, the ids of some candidates for its context, and for each candidate a
    label: 1 if it stood near the word, 0 if it was drawn at random. The output is one logit for
    each candidate. `model.words.rows()` gives the vectors.
    """

    def __init__(self, embedding_dim: int = 64) -> None:
        super().__init__()
        self.words = SparseEmbedding(embedding_dim, init_scale=0.5 / embedding_dim)
        self.contexts = SparseEmbedding(embedding_dim, init_scale=0.5 / embedding_dim)

    def forward(self, word: Tensor, candidates: Tensor) -> Tensor:
        words = self.words(word.reshape([-1, 1]))
        return (words * self.contexts(candidates.reshape([0, -1]))).sum(2)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = labels.astype(logits.dtype).reshape(logits.shape)
        return nn.functional.binary_cross_entropy_with_logits(logits, targets)

    def make_optimizer(self, schedule: Schedule) -> paddle.optimizer.Optimizer:
        return paddle.optimizer.Adam(0.01, parameters=self.parameters())
