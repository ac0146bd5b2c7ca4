"""Models with several optimizers or with `all_gather`, and the plain loops that they must equal."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from fleettrain import Callback, Trainer, all_gather
from fleettrain.models import SparseEmbedding
from tests import plain

# In batches of 6, the last has one row, so that ranks are left without any.
X, Y = plain.classes(25)
Z = np.random.default_rng(1).normal(size=(25, 6)).astype("float32")
IDS = np.random.default_rng(2).integers(0, 9, (25, 2))


def batches(data, rows):
    for start in range(0, len(data[0]), rows):
        yield [paddle.to_tensor(field[start : start + rows]) for field in data]


class Crashed(Exception):
    pass


class Crash(Callback):
    def on_step_end(self, state):
        if state.step == 3:
            raise Crashed


def trainer(model, optimizers=None, **options):
    return Trainer(model, optimizers, progress=False, **options)


def fit(model, data, rows=6, optimizers=None, epochs=1, **options):
    """Train on `data` in order, and validate on it."""
    history = trainer(model, optimizers, **options).fit(
        data, data, epochs=epochs, global_batch_size=rows, shuffle=False
    )
    return {"weights": plain.weights(model), "history": history}


class GAN(nn.Layer):
    def __init__(self, rate=0.02):
        super().__init__()
        self.generator, self.critic, self.rate = plain.mlp(outputs=6), plain.mlp(outputs=1), rate

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch, optimizer_index):
        real, noise = batch
        fake = self.critic(self(noise))
        if optimizer_index == 0:
            return F.softplus(fake).mean() + F.softplus(-self.critic(real)).mean()
        return {"loss": F.softplus(-fake).mean(), "fooled": (fake > 0).astype("float32").mean()}

    def make_optimizer(self, schedule=None):
        first = paddle.optimizer.lr.ExponentialDecay(0.2, 0.9)
        second = paddle.optimizer.lr.ExponentialDecay(self.rate, 0.8)
        clip = nn.ClipGradByGlobalNorm(0.1)
        return [
            plain.momentum(self.critic, first, grad_clip=clip),
            paddle.optimizer.Adam(second, epsilon=1e-4, parameters=self.generator.parameters()),
        ]


class Shared(GAN):
    """As in InfoGAN, a third optimizer holds what the others do. Its loss is a sum."""

    def training_step(self, batch, optimizer_index):
        if optimizer_index < 2:
            return super().training_step(batch, optimizer_index)
        return ((self.critic(self(batch[1])) - batch[1][:, :1]) ** 2).sum()

    def make_optimizer(self, schedule=None):
        return [*super().make_optimizer(), plain.momentum(self, 0.002)]


def loop_in_turns(model, data, rows=6):
    optimizers = model.make_optimizer()
    for batch in batches(data, rows):
        for index, optimizer in enumerate(optimizers):
            model.clear_gradients()
            if (result := model.training_step(batch, index)) is not None:
                (result["loss"] if isinstance(result, dict) else result).backward()
                optimizer.step()
                if not isinstance(optimizer._learning_rate, float):
                    optimizer._learning_rate.step()
    return plain.weights(model)


class Clicks(nn.Layer):
    """One loss: Adagrad for the table, and Adam for the rest."""

    def __init__(self, sparse=True, hashed=False):
        super().__init__()
        paddle.seed(0)
        self.table = SparseEmbedding(3) if hashed else nn.Embedding(9, 3, sparse=sparse)
        self.head = plain.mlp()

    def forward(self, ids):
        return self.head(self.table(ids).reshape([-1, 6]))

    def make_optimizer(self, schedule=None):
        return [
            paddle.optimizer.Adagrad(0.1, 1e-3, parameters=self.table.parameters()),
            paddle.optimizer.Adam(0.02, epsilon=1e-4, parameters=self.head.parameters()),
        ]


class ClicksInTurns(Clicks):
    def training_step(self, batch, optimizer_index):
        return F.cross_entropy(self(batch[0]), batch[1])


def loop(model, data, loss, optimizers, rows=6):
    for batch in batches(data, rows):
        loss(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
    return plain.weights(model)


def scores(queries, keys):
    return queries @ keys.T


def all_rows(model, batch, gather):
    """Every rank computes the whole loss."""
    logits = scores(gather(model(batch[0])), gather(model(batch[1])))
    label = paddle.arange(len(logits))
    loss = (F.cross_entropy(logits, label) + F.cross_entropy(logits.T, label)) / 2
    return {"loss": loss, "output": logits, "label": label}


def own_rows(model, batch, gather):
    """A rank's own queries meet the keys of all."""
    keys, start = gather(model(batch[1]), return_start=True)
    logits = scores(model(batch[0]), keys)
    label = paddle.arange(len(logits)) + start
    return {"loss": F.cross_entropy(logits, label), "output": logits, "label": label}


def mixed(model, batch, gather):
    """A mean over all rows, one over some of a rank's own, and a sum over all of those."""
    kept = (batch[2] > 0).astype("float32")
    losses = F.cross_entropy(model(batch[0]), batch[2], reduction="none").reshape([-1])
    some = (losses * kept).sum() / kept.sum().clip(min=1)
    result = all_rows(model, batch, gather)
    return {"loss": result["loss"] + some + 0.1 * (model(batch[1]) ** 2).sum()}


def no_mean(model, batch, gather):
    """Of the gathered rows alone, with booleans among them, and a call that is not used."""
    gather(model(batch[1]))
    same = gather(batch[2] == 1).astype("float32").unsqueeze(1)
    return {"loss": paddle.logsumexp(gather(model(batch[0])) * (same + 1))}


def stated(model, batch, gather):
    """Some ranks have nothing to count, but their rows are negatives for the others."""
    logits = scores(model(batch[0]), gather(model(batch[1])))
    kept = (batch[2] != 1).astype("float32")
    return {"loss": (logits.logsumexp(1) * kept).sum() / kept.sum(), "weight": kept.sum()}


LOSSES = {f.__name__: f for f in (all_rows, own_rows, mixed, no_mean, stated)}


def alone(tensor, return_start=False):
    return (tensor, 0) if return_start else tensor


class Towers(nn.Layer):
    def __init__(self, name, net=None):
        super().__init__()
        self.net, self.compute = net or plain.mlp(), LOSSES[name]

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self.compute(self, batch, all_gather)

    def make_optimizer(self, schedule=None):
        return plain.momentum(self, 0.02)
