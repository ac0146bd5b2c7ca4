"""An MLP on arrays in memory, and the Trainer's own cost beside a hand-written loop."""

import itertools
import math

import numpy as np

from benchmarks import floors, harness, peers

ROWS, BATCH, EPOCHS = 60_000, 64, 2


def digits_like(rows, width=784, classes=10):
    """MNIST's shape: noisy copies of a pattern per class, which take some epochs to learn."""
    rng = np.random.default_rng(0)
    label = rng.integers(0, classes, rows)
    patterns = rng.standard_normal((classes, width), np.float32)
    return 0.08 * patterns[label] + rng.standard_normal((rows, width), np.float32), label


def paddle_mlp(device, sizes=(784, 256, 10)):
    import paddle

    paddle.set_device(device)
    paddle.seed(0)
    pairs = itertools.pairwise(sizes)
    layers = [layer for pair in pairs for layer in (paddle.nn.Linear(*pair), paddle.nn.ReLU())]
    return paddle.nn.Sequential(*layers[:-1])


def with_fleettrain(device):
    from fleettrain import Trainer

    net, data = paddle_mlp(device), digits_like(ROWS)
    seconds, history = peers.timed(
        lambda: Trainer(net, device=device).fit(data, epochs=EPOCHS, batch_size=BATCH)
    )
    return {"seconds": seconds, "loss": history[-1]["loss"]}


class Slices:
    """Batches cut from the arrays with one index each, in a new order at every epoch."""

    def __init__(self, arrays, convert):
        self.arrays, self.convert, self.rng = arrays, convert, np.random.default_rng(0)

    def __len__(self):
        return math.ceil(ROWS / BATCH)

    def __iter__(self):
        for rows in np.split(self.rng.permutation(ROWS), range(BATCH, ROWS, BATCH)):
            yield [self.convert(array.take(rows, 0)) for array in self.arrays]


def with_paddle_model(device, sliced):
    import paddle

    net, (x, y) = paddle_mlp(device), digits_like(ROWS)

    class Rows(paddle.io.Dataset):  # several times faster than TensorDataset
        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return x[row], y[row : row + 1]

    if sliced:
        loader = Slices([x, y[:, None]], paddle.to_tensor)
    else:
        loader = paddle.io.DataLoader(Rows(), batch_size=BATCH, shuffle=True)
    optimizer = paddle.optimizer.Adam(parameters=net.parameters(), use_multi_tensor=sliced)
    return peers.fit_with_paddle_model(net, optimizer, loader, EPOCHS)


def with_lightning(device, sliced):
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    for layer in net[::2]:  # Paddle's first weights
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    if sliced:
        loader = Slices(digits_like(ROWS), torch.from_numpy)
    else:
        rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, digits_like(ROWS)))
        loader = torch.utils.data.DataLoader(rows, BATCH, shuffle=True)
    return peers.fit_with_lightning(
        net, lambda parameters: torch.optim.Adam(parameters, fused=True), loader, EPOCHS, device
    )


WIDE, WIDE_BATCH, WIDE_STEPS = (784, 768, 512, 10), 96, 60


def overhead(device, by_hand):
    """About 5 ms a step on one thread. Both sides have our tuning and update, and no metric."""
    import paddle

    from fleettrain import Trainer
    from fleettrain.compat.tensors import gradient
    from fleettrain.cpu import tuning
    from fleettrain.cpu.update import fused_update

    tuning.tune()
    net, data = paddle_mlp(device, WIDE), digits_like(WIDE_BATCH * WIDE_STEPS)
    optimizer = paddle.optimizer.Adam(parameters=net.parameters())
    batches = [
        [paddle.to_tensor(field[start : start + WIDE_BATCH]) for field in data]
        for start in range(0, len(data[0]), WIDE_BATCH)
    ]

    def loop():
        parameters = net.parameters()
        update = fused_update(optimizer, parameters, parameters) or (lambda _: optimizer.step())
        for x, y in batches * 5:
            paddle.nn.functional.cross_entropy(net(x), y).backward()
            update([*map(gradient, parameters)])
            optimizer.clear_grad(set_to_zero=False)

    def fit():
        trainer = Trainer(net, optimizer, metrics=[], device=device)
        trainer.fit(data, epochs=5, batch_size=WIDE_BATCH, shuffle=False)

    seconds, _ = peers.timed(loop if by_hand else fit)
    size = float(net[0].weight.abs().mean())
    return {"seconds": seconds, "ms_per_step": seconds * 1000 / (5 * WIDE_STEPS), "weights": size}


def comparisons(options):
    device = {"device": options.device}
    same, by_row, sliced = peers.threads(), {**device, "sliced": False}, {**device, "sliced": True}
    ours = harness.Side("fleettrain", with_fleettrain, device, same)
    yield harness.Comparison(
        "MLP, arrays",
        [
            ours,
            peers.cold(ours),
            *peers.paddle_sides("paddle.Model, slices", with_paddle_model, sliced, None, None),
            *peers.paddle_sides("paddle.Model, DataLoader", with_paddle_model, by_row, 2.5, 3),
            harness.Side("Lightning, slices", with_lightning, sliced, same),
            harness.Side(
                "Lightning, DataLoader", with_lightning, by_row, same, target=2, extra=True
            ),
            floors.side([784, 256, 10], BATCH, EPOCHS * ROWS // BATCH, options.device),
        ],
        same={"loss": 0.03},
    )
    one = peers.threads(1)
    yield harness.Comparison(
        "The Trainer's own cost",
        [
            harness.Side("fleettrain", overhead, {**device, "by_hand": False}, one),
            harness.Side(
                "a hand-written loop", overhead, {**device, "by_hand": True}, one, target=0.95
            ),
        ],
        same={"weights": 1e-6},
    )


if __name__ == "__main__":
    harness.main(comparisons)
