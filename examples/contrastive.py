"""Learns to match the top half of a digit with its bottom half, from in-batch negatives.

Two towers embed the halves of scikit-learn's 8x8 digits, as CLIP's do pictures and captions. With
`all_gather`, each half is told apart from those on all ranks, so any number of ranks gives the
same model. Accuracy is how often a top half finds its own bottom half, among the 100 in a batch.
"""

import argparse

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from sklearn.datasets import load_digits

from fleettrain import Trainer, all_gather


def tower(width=128):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))


class Halves(nn.Layer):
    def __init__(self):
        super().__init__()
        self.upper, self.lower = tower(), tower()
        self.log_scale = self.create_parameter([], default_initializer=nn.initializer.Constant(2))

    def forward(self, top, bottom):
        return F.normalize(self.upper(top)), F.normalize(self.lower(bottom))

    def training_step(self, batch):
        tops, bottoms = (all_gather(half) for half in self(batch["top"], batch["bottom"]))
        logits, label = tops @ bottoms.T * self.log_scale.exp(), paddle.arange(len(tops))
        loss = (F.cross_entropy(logits, label) + F.cross_entropy(logits.T, label)) / 2
        return {"loss": loss, "output": logits, "label": label, "scale": self.log_scale.exp()}


def train(epochs=30, max_steps=None, held_out=300):
    images = load_digits().data / 8 - 1
    images = np.random.default_rng(0).permutation(images)
    data, val_data = (
        {"top": part[:, :32], "bottom": part[:, 32:]}
        for part in (images[held_out:], images[:held_out])
    )
    paddle.seed(0)
    model = Halves()
    optimizer = paddle.optimizer.AdamW(3e-3, epsilon=1e-6, parameters=model.parameters())
    trainer = Trainer(model, optimizer, metrics=["accuracy", "top5"])
    history = trainer.fit(data, val_data, epochs=epochs, max_steps=max_steps, global_batch_size=100)
    return trainer, history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    train(parser.parse_args().epochs)
