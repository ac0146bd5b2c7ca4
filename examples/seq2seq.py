"""A small Transformer that rewrites dates, as from "Sunday, 07 March 2021" to "2021-03-07".

It trains with teacher forcing, and is validated by what it generates: `validation_step` decodes
one character after another, and the metric counts the dates that are right as a whole.
`predict_step` returns text. The dates are made up here.
"""

import argparse
import datetime

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from fleettrain import Trainer

FORMS = ["%A, %d %B %Y", "%B %d, %Y", "%d %b %Y", "%d.%m.%Y", "%m/%d/%Y", "%a %b %d %Y"]
PAD, START, ASCII = 0, 1, 128
SOURCE, TARGET = 28, 10  # characters


def encode(texts, length):
    return np.array([list(text.encode().ljust(length, bytes([PAD]))) for text in texts])


def dates(count):
    rng, first = np.random.default_rng(0), datetime.date(1950, 1, 1)
    days = [first + datetime.timedelta(int(n)) for n in rng.choice(36_500, count, replace=False)]
    return {
        "source": encode([day.strftime(rng.choice(FORMS)) for day in days], SOURCE),
        "target": encode([day.isoformat() for day in days], TARGET),
    }


class Rewriter(nn.Layer):
    def __init__(self, width=48):
        super().__init__()
        self.characters, self.places = nn.Embedding(ASCII, width), nn.Embedding(SOURCE, width)
        self.transformer = nn.Transformer(width, 4, 1, 1, 2 * width, 0.0, normalize_before=True)
        self.head = nn.Linear(width, ASCII)

    def embed(self, tokens):
        return self.characters(tokens) + self.places(paddle.arange(tokens.shape[1]))

    def read(self, source):
        padding = (source == PAD).astype("float32").unsqueeze([1, 2]) * -1e9
        return self.transformer.encoder(self.embed(source), padding), padding

    def write(self, before, memory, padding):
        future = paddle.triu(paddle.full([before.shape[1]] * 2, -1e9), 1)
        return self.head(self.transformer.decoder(self.embed(before), memory, future, padding))

    def generate(self, source):
        read, tokens = self.read(source), paddle.full([len(source), 1], START, "int64")
        for _ in range(TARGET):
            following = self.write(tokens, *read)[:, -1].argmax(1, keepdim=True)
            tokens = paddle.concat([tokens, following], 1)
        return tokens[:, 1:]

    def training_step(self, batch):
        target = batch["target"]
        before = paddle.concat([paddle.full_like(target[:, :1], START), target[:, :-1]], 1)
        return F.cross_entropy(self.write(before, *self.read(batch["source"])), target)

    def validation_step(self, batch):
        generated = self.generate(batch["source"])
        return {"loss": self.training_step(batch), "output": generated, "label": batch["target"]}

    def predict_step(self, batch):
        return ["".join(map(chr, row)) for row in self.generate(batch["source"]).tolist()]

    def make_optimizer(self, schedule):
        rate = paddle.optimizer.lr.OneCycleLR(8e-3, schedule.total_steps)
        clip = nn.ClipGradByGlobalNorm(1.0)
        return paddle.optimizer.AdamW(
            rate, beta2=0.98, epsilon=1e-6, parameters=self.parameters(), grad_clip=clip
        )


def exact_match(generated, target):
    return (np.asarray(generated) == np.asarray(target)).all(1).mean()


def train(epochs=4, rows=6400, held_out=256):
    everything = dates(rows + held_out)
    data = {name: field[held_out:] for name, field in everything.items()}
    val_data = {name: field[:held_out] for name, field in everything.items()}
    paddle.seed(0)
    trainer = Trainer(Rewriter(), metrics=[exact_match], lr_interval="step")
    return trainer, trainer.fit(data, val_data, epochs=epochs, global_batch_size=32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    trainer, _ = train(parser.parse_args().epochs)
    texts = ["Sunday, 07 March 2021", "July 20, 1969", "09.11.1989"]
    for text, date in zip(texts, trainer.predict({"source": encode(texts, SOURCE)}), strict=True):
        if trainer.is_main:
            print(f"{text} -> {date}")
