"""A conditional GAN that draws scikit-learn's 8x8 digits, with two optimizers in turns.

Each row comes with its noise, drawn in `__getitem__`, where the Trainer seeds numpy by the row and
the epoch. So any number of ranks gives the same model. `validation_step` draws a digit for each
held-out label, and the metric asks a nearest-neighbour judge whether it shows that digit.
"""

import argparse

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from sklearn.datasets import load_digits

from fleettrain import Trainer

NOISE, PIXELS, DIGITS = 16, 64, 10


class WithNoise(paddle.io.Dataset):
    def __init__(self, images, digits):
        self.images, self.digits = images, digits

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        noise = np.random.standard_normal(NOISE).astype("float32")
        return {"image": self.images[row], "digit": self.digits[row], "noise": noise}


def network(inputs, outputs, width=128):
    return nn.Sequential(
        *(nn.Linear(inputs + DIGITS, width), nn.Silu()),
        *(nn.Linear(width, width), nn.Silu()),
        nn.Linear(width, outputs),
    )


def with_digit(values, digit):
    return paddle.concat([values, F.one_hot(digit, DIGITS)], 1)


class GAN(nn.Layer):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(NOISE, PIXELS), network(PIXELS, 1)

    def forward(self, noise, digit):
        return F.sigmoid(self.generator(with_digit(noise, digit)))

    def training_step(self, batch, optimizer_index):
        digit = batch["digit"]
        fake = self.critic(with_digit(self(batch["noise"], digit), digit))
        if optimizer_index == 1:
            return F.softplus(-fake).mean()
        real = self.critic(with_digit(batch["image"], digit))
        return (F.softplus(-real) + F.softplus(fake)).mean()

    def validation_step(self, batch):
        return {"output": self(batch["noise"], batch["digit"]), "label": batch["digit"]}

    def make_optimizer(self, schedule):
        return [
            paddle.optimizer.Adam(2e-3, beta1=0.5, epsilon=1e-6, parameters=part.parameters())
            for part in (self.critic, self.generator)
        ]


def train(epochs=30, max_steps=None, held_out=300):
    images, digits = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    known, known_digits = images[held_out:], digits[held_out:]

    def recognised(drawn, digit):
        distances = (known**2).sum(1) - 2 * np.asarray(drawn) @ known.T
        return (known_digits[distances.argmin(1)] == np.asarray(digit)).mean()

    paddle.seed(0)
    trainer = Trainer(GAN(), metrics=[recognised])
    data, val_data = WithNoise(known, known_digits), WithNoise(images[:held_out], digits[:held_out])
    history = trainer.fit(data, val_data, epochs=epochs, max_steps=max_steps, global_batch_size=64)
    return trainer, history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    trainer, _ = train(parser.parse_args().epochs)
    noise = np.random.default_rng(0).standard_normal((DIGITS, NOISE))
    drawn = trainer.predict({"noise": noise, "digit": np.arange(DIGITS)})
    if trainer.is_main:
        for line in drawn.reshape(DIGITS, 8, 8).transpose(1, 0, 2):
            print(" ".join("".join(" .o#"[int(p * 3.99)] for p in digit) for digit in line))
