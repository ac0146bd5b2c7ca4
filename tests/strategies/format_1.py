"""The runs behind `format-1/`, which the first release wrote by running this file on two ranks."""

import numpy as np
import paddle
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.strategies import DataParallel, ParameterServer

X = np.sin(np.arange(66, dtype="float32")).reshape(22, 3)
IDS = np.arange(22) % 5
Y = np.cos(X[:, :1] + IDS[:, None]).astype("float32")
# name: the strategy, and whether the embedding is a sparse table
RUNS = {
    "sharded": (lambda: DataParallel(shard_optimizer=True), False),
    "local-sgd": (lambda: DataParallel(local_sgd_steps=3), False),
    "tables": (ParameterServer, True),
}
SAVED, END = 4, 9  # the first is between two of local SGD's averages


class Net(nn.Layer):
    """Nothing in it is drawn by Paddle, whose releases draw differently."""

    def __init__(self, sparse):
        super().__init__()
        self.linear = nn.Linear(3, 1, nn.initializer.Constant(0.3))
        self.table = nn.Embedding(5, 1, sparse=sparse, weight_attr=nn.initializer.Constant(0.5))

    def forward(self, x, ids):
        return self.linear(x) * self.table(ids)


def trainer(name, *callbacks):
    strategy, sparse = RUNS[name]
    model = Net(sparse)
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    options = {"loss": nn.MSELoss(), "callbacks": callbacks, "progress": False}
    return Trainer(model, optimizer, strategy=strategy(), **options)


def predictions(name, *callbacks):
    made = trainer(name, *callbacks)
    made.fit((X, IDS, Y), max_steps=END, global_batch_size=4)
    return made.predict((X, IDS))


if __name__ == "__main__":
    for name in RUNS:  # of these checkpoints, only step SAVED is kept
        np.save(f"{name}.npy", predictions(name, Checkpoint(name, SAVED, keep=None)))
