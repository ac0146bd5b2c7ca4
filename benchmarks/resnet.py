"""ResNet-50 from JPEG files at 224 px, and ResNet-18 on one rank and on two."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import harness, peers
from benchmarks.jpeg_loading import SIZE, paddle_loader, photo_list

ROWS, BATCH, RATE = 96, 8, 0.001


def paddle_resnet(device, depth=50):
    import paddle

    paddle.set_device(device)
    paddle.seed(0)
    net = getattr(paddle.vision.models, f"resnet{depth}")()
    paddle.nn.initializer.Normal(std=0.01)(net.fc.weight)  # the same start for every side
    return net, paddle.optimizer.Momentum(RATE, 0.9, net.parameters(), weight_decay=1e-4)


def with_fleettrain(path, device, precision):
    from fleettrain import Trainer
    from fleettrain.callbacks import AMP
    from fleettrain.data import ImageList

    net, optimizer = paddle_resnet(device)
    amp = [AMP(dtype=precision)] if precision != "float32" else []

    def fit():
        trainer = Trainer(net, optimizer, device=device, callbacks=amp)
        return trainer.fit(ImageList(path), batch_size=BATCH)

    seconds, history = peers.timed(fit)
    return {"seconds": seconds, "loss": history[-1]["loss"], "images_per_s": ROWS / seconds}


def with_paddle_model(path, device):
    net, optimizer = paddle_resnet(device)
    return peers.fit_with_paddle_model(net, optimizer, paddle_loader(path, BATCH, 2), 1)


def torch_resnet50():
    """torchvision's network. That package has no build for the CPU wheel of torch."""
    from torch import nn

    def unit(inputs, outputs, kernel, stride=1):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        nn.init.kaiming_normal_(conv.weight)
        return [conv, nn.BatchNorm2d(outputs)]

    class Bottleneck(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            first, second = unit(inputs, width, 1), unit(width, width, 3, stride)
            last = unit(width, 4 * width, 1)
            self.path = nn.Sequential(*first, nn.ReLU(True), *second, nn.ReLU(True), *last)
            self.skip = nn.Sequential(*unit(inputs, 4 * width, 1, stride) * (inputs != 4 * width))

        def forward(self, x):
            return self.path(x).add_(self.skip(x)).relu_()

    layers, inputs = [*unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    head = nn.Linear(inputs, 1000)
    nn.init.normal_(head.weight, std=0.01)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def photos_for_torch(path):
    import random

    import cv2
    import torch

    mean, deviation = np.float32([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])

    class Photos(torch.utils.data.Dataset):
        rows = [line.rsplit(maxsplit=1) for line in Path(path).read_text().splitlines()]

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            image = cv2.imread(self.rows[row][0], cv2.IMREAD_COLOR_RGB)
            side = random.uniform(0.08, 1) ** 0.5
            height, width = (int(size * side) for size in image.shape[:2])
            top, left = (
                random.randint(0, len(image) - height),
                random.randint(0, image.shape[1] - width),
            )
            image = cv2.resize(image[top : top + height, left : left + width], (SIZE, SIZE))
            image = (image[:, :: random.choice([1, -1])] - mean) / deviation
            return image.transpose(2, 0, 1), int(self.rows[row][1])

    torch.manual_seed(0)
    return torch.utils.data.DataLoader(Photos(), BATCH, shuffle=True, num_workers=2)


def torch_optimizer(parameters):
    import torch

    return torch.optim.SGD(parameters, RATE, 0.9, weight_decay=1e-4, fused=True)


def with_lightning(path, device):
    loader = photos_for_torch(path)
    return peers.fit_with_lightning(torch_resnet50(), torch_optimizer, loader, 1, device)


def with_channels_last(path, device, precision):
    """PyTorch at its best: a bare loop, channels last, and a fused optimizer."""
    import torch

    loader, place = photos_for_torch(path), "cuda" if device == "gpu" else device
    net = torch_resnet50().to(place, memory_format=torch.channels_last)
    optimizer = torch_optimizer(net.parameters())

    def fit():
        losses = []
        for images, labels in loader:
            with torch.autocast(place, torch.bfloat16, enabled=precision == "bfloat16"):
                logits = net(images.to(place, memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels.to(place))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    seconds, loss = peers.timed(fit)
    return {"seconds": seconds, "loss": loss}


def rank_of_resnet18(path, device, result):
    from fleettrain import Trainer
    from fleettrain.data import ImageList

    trainer = Trainer(*paddle_resnet("cpu", 18), device=device)
    seconds, history = peers.timed(lambda: trainer.fit(ImageList(path), global_batch_size=32))
    if trainer.is_main:
        Path(result).write_text(json.dumps({"seconds": seconds, "loss": history[-1]["loss"]}))


def on_ranks(path, device, ranks):
    """Each rank gets one core, for its decoding too."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:ranks])
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "rank.py")
        script.write_text(
            "import sys, benchmarks.resnet\nbenchmarks.resnet.rank_of_resnet18(*sys.argv[1:])"
        )
        launch = [sys.executable, "-m", "fleettrain", "launch", "--nproc_per_node", str(ranks)]
        subprocess.run([*launch, script, path, device, "result"], cwd=folder, check=True)
        return json.loads(Path(folder, "result").read_text())


def half_of_resnet18(path, device, core):
    from fleettrain import Trainer
    from fleettrain.data import ImageList

    os.sched_setaffinity(0, [core])
    trainer = Trainer(*paddle_resnet("cpu", 18), device=device)
    steps = 3 * ROWS // 32
    seconds, history = peers.timed(
        lambda: trainer.fit(ImageList(path), batch_size=16, max_steps=steps)
    )
    return {"seconds": seconds, "loss": history[-1]["loss"]}


def side_by_side(path, device):
    """The floor for two ranks: two processes that do a rank's work, and exchange nothing."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        half = partial(half_of_resnet18, path, device)
        halves = pool.map(half, sorted(os.sched_getaffinity(0))[:2])
        return max(halves, key=lambda result: result["seconds"])


def comparisons(options):
    job, same = {"path": photo_list(options, ROWS), "device": options.device}, peers.threads()
    for precision in peers.PRECISIONS:
        own, full = {**job, "precision": precision}, precision == "float32"
        ours = harness.Side("fleettrain", with_fleettrain, own, same)
        best, default = (1.15, 1.5) if full else (1.1, 2.5)
        sides = [
            harness.Side("PyTorch, channels last", with_channels_last, own, same, target=best),
            harness.Side("Lightning's defaults", with_lightning, job, same, target=default),
        ]
        if full:
            sides += peers.paddle_sides("paddle.Model", with_paddle_model, job, 1.15, 3, extra=True)
        yield harness.Comparison(
            f"ResNet-50, 224 px, JPEG files, {precision}",
            [ours, *sides, peers.cold(ours)],
            same={"loss": 0.4},
            repeats=3,
        )
    job, one = {**job, "path": photo_list(options, 3 * ROWS)}, peers.threads(1)
    yield harness.Comparison(
        "ResNet-18, 2 ranks",
        [
            harness.Side("fleettrain", on_ranks, {**job, "ranks": 2}, one),
            harness.Side("fleettrain, 1 rank", on_ranks, {**job, "ranks": 1}, one, target=1.7),
            harness.Side("2 processes that exchange nothing", side_by_side, job, one),
        ],
        same={"loss": 0.1},
        repeats=3,
    )


if __name__ == "__main__":
    harness.main(comparisons)
