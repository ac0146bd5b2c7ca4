"""The run behind `format-1/`, which the first release wrote by running this file."""

import numpy as np
import paddle
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.models import SparseEmbedding

IDS = np.arange(12).reshape(6, 2) % 10
DATA = IDS, np.float32(IDS[:, :1] % 3)


class Both(nn.Layer):
    """Both kinds of table. Nothing in it is drawn by Paddle, whose releases draw differently."""

    def __init__(self):
        super().__init__()
        self.table = SparseEmbedding(1, per_slot=True, padding_idx=9)
        self.fixed = nn.Embedding(10, 1, sparse=True, weight_attr=nn.initializer.Constant(0.5))

    def forward(self, ids):
        return (self.table(ids) + self.fixed(ids)).sum(1)


def trainer(*callbacks):
    model = Both()
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    return Trainer(model, optimizer, loss=nn.MSELoss(), callbacks=callbacks, progress=False)


def fit(steps, *callbacks):
    made = trainer(*callbacks)
    made.fit(DATA, max_steps=steps, batch_size=2, shuffle=False)
    return made


if __name__ == "__main__":
    fit(4, Checkpoint("checkpoints")).save("saved")
