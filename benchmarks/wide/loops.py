"""Streamed prediction and several optimizers, against hand-written loops on sliced arrays."""

import numpy as np
import paddle
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from paddle import nn
from paddle.nn import functional as F

from benchmarks.wide import plain
from benchmarks.wide.work import CLASSES, Work, dense_net
from fleettrain import Trainer

WORK = Work(lambda: dense_net(130, 470, 210), [130], 9000, 90)
NOISE = 17


def streamed(folder):
    (x, _), size = WORK.arrays(), WORK.size
    trainer = Trainer(net := WORK.build())

    def outputs():
        return plain.predict(net, lambda batch: net(*batch), plain.slices([x], size))

    def write(writer, path):
        schema = pa.schema([(f"output_{n}", pa.float32()) for n in range(CLASSES)])
        with writer(path, schema) as file:
            for output in outputs():
                file.write(pa.table(list(output.T), schema=schema))

    yield (
        "predict_batches",
        lambda: sum(map(len, trainer.predict_batches(x, size))),
        lambda: sum(map(len, outputs())),
    )
    for kind, writer in ("parquet", pa.parquet.ParquetWriter), ("csv", pa.csv.CSVWriter):
        yield (
            f"predict to .{kind}",
            lambda: trainer.predict(x, size, to=folder / f"ours.{kind}"),
            lambda: write(writer, folder / f"theirs.{kind}"),
        )


class GAN(nn.Layer):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(130, 350), nn.LeakyReLU(), nn.Linear(350, 1))
        self.generator = nn.Sequential(nn.Linear(NOISE, 350), nn.ReLU(), nn.Linear(350, 130))

    def training_step(self, batch, optimizer_index):
        real, noise = batch
        fake = self.generator(noise)
        if optimizer_index == 0:
            return (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(real))).mean()
        return F.softplus(-self.critic(fake)).mean()


def optimizers(layers, by_hand):
    return [
        paddle.optimizer.Adam(parameters=layer.parameters(), use_multi_tensor=by_hand)
        for layer in layers
    ]


def several_optimizers():
    data, size, net, gan = WORK.arrays(), WORK.size, WORK.build(), GAN()
    pairs = data[0], np.ascontiguousarray(data[0][:, :NOISE])

    def loss(batch):
        return F.cross_entropy(net(batch[0]), batch[1])

    def take_turns():
        both = optimizers(gan.children(), True)
        for batch in map(plain.tensors, plain.slices(pairs, size)):
            for index, optimizer in enumerate(both):
                gan.clear_gradients(False)
                plain.update(gan.training_step(batch, index), [optimizer])

    yield (
        "fit, three optimizers",
        lambda: Trainer(net, optimizers(net, False), metrics=[]).fit(data, batch_size=size),
        lambda: plain.fit(net, loss, plain.slices(data, size), optimizers(net, True)),
    )
    yield (
        "fit, two optimizers in turns",
        lambda: Trainer(gan, optimizers(gan.children(), False)).fit(pairs, batch_size=size),
        take_turns,
    )


def cases(folder):
    yield from streamed(folder)
    yield from several_optimizers()
