"""The host's time in a step of ResNet-50 at batch 256, outside the forward and backward passes.

python -m benchmarks.host_time

It runs on the tests' simulated device, with full-size batches on the host. The figures are CPU
time of the training thread, so decoding is left out. So is the time within Paddle's operations,
which here the host computes itself: they are counted, and the estimate adds 10 us to launch each.
To be quick, the model has ResNet-50's count of tensors with a few values in each, and one pixel
of each image is uploaded. None of this is a GPU's speed.
"""

import inspect
import os
import time
from contextlib import contextmanager

import numpy as np
import paddle
from paddle import nn

from benchmarks.harness import Side, in_a_fresh_process
from fleettrain import Callback, Trainer
from fleettrain.callbacks import AMP
from fleettrain.compat.upload import QueuedUploader
from fleettrain.data.images.reader import Images
from fleettrain.data.plan import Batch, Reader
from fleettrain.metrics import tracker
from fleettrain.trainer import feed
from tests import simulated

BATCH, SIDE, WIDTH, STEPS, WARM_UP, TARGET = 256, 224, 8, 16, 4, 5
LAUNCH = 10e-6
# The operations that do not go through `paddle._C_ops`.
METHODS = ["numpy", "_copy_to", "astype", "__add__", "__mul__", "__truediv__"]
METHODS += ["__eq__", "__gt__", "__lt__", "argmax", "sum", "sqrt", "isnan"]
CASES = {  # whether an image reader gives the batches, and whether AMP is on
    "an image reader": (True, False),
    "an image reader, AMP": (True, True),
    "your own float32 batches, AMP": (False, True),
}


class Shrunk(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norms = nn.LayerList(nn.BatchNorm2D(WIDTH) for _ in range(53))
        # Clipping joins gradients of like shape: these make 16 groups, as ResNet-50's do.
        shapes = [[1] * (1 + number % 3) + [WIDTH + number % 5] for number in range(53 + 2)]
        self.weights = nn.ParameterList(map(self.create_parameter, shapes))
        self.trained = [p for p in self.parameters() if not p.stop_gradient]

    def forward(self, images):
        flat = [parameter.flatten() for parameter in self.trained]
        return images.sum([1, 2, 3]).unsqueeze(1) * paddle.concat(flat).sum() * self.trained[0]


class OnePixel(QueuedUploader):
    def upload(self, array):
        if array.ndim == 4 and array.shape[-1] > 1:
            if array.dtype != np.uint8:  # only the image readers write into pinned memory
                self.empty(array.shape, array.dtype)[...] = array
            array = array[:, :, :1, :1]
        return super().upload(array)


class Decoded(Images):
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)

    def _standard(self, row, rng):
        return self.pixels


class Floats(Reader):
    def batches(self, plan):
        batch = np.ones((BATCH, 3, SIDE, SIDE), np.float32), np.zeros(BATCH, np.int64)
        return (Batch(batch, BATCH) for _ in range(STEPS))


class Clock(Callback):
    """Seconds and operations of each step outside the two passes, and of those after its read."""

    def __init__(self):
        self.outside, self.exposed = [], []
        self.in_operations, self.operations, self.inside = 0.0, 0, False
        self.left = self.read_at = self.spent = self.now()
        for name, value in list(vars(paddle._C_ops).items()):
            if inspect.isbuiltin(value):
                setattr(paddle._C_ops, name, self.counted(value))
        for name in METHODS:
            setattr(paddle.Tensor, name, self.counted(getattr(paddle.Tensor, name)))

    def now(self):
        return np.array([time.thread_time() - self.in_operations, self.operations])

    def counted(self, operation):
        def call(*args, **kwargs):
            if self.inside:
                return operation(*args, **kwargs)
            self.inside, began = True, time.thread_time()
            result = operation(*args, **kwargs)
            self.in_operations += time.thread_time() - began
            self.inside, self.operations = False, self.operations + 1
            if operation.__name__ == "numpy":
                self.read_at = self.now()
            return result

        return call

    @contextmanager
    def around_forward(self, state):
        self.outside.append(self.spent + self.now() - self.left)
        self.exposed.append(self.now() - self.read_at)
        yield
        self.left = self.now()

    @contextmanager
    def around_backward(self, state):
        self.spent = self.now() - self.left
        yield
        self.left = self.now()


def measure(clock, images, amp):
    clock.outside, clock.exposed, model = [], [], Shrunk()
    uploader = OnePixel(paddle.CustomPlace("sim", 0), paddle.CPUPlace())
    feed.uploader_for = lambda _: uploader
    tracker._LARGE = 0  # reduce the outputs on the device, as with 1,000 classes
    rate, clip = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, STEPS), nn.ClipGradByGlobalNorm(10)
    optimizer = paddle.optimizer.Momentum(rate, 0.9, model.parameters(), False, 1e-4, clip)
    trainer = Trainer(
        model,
        optimizer,
        metrics=["accuracy", "top5"],
        callbacks=[clock, *[AMP()] * amp],
        device="sim",
        progress=False,
        lr_interval="step",
    )
    rows = BATCH * STEPS
    data = Decoded([""] * rows, np.arange(rows) % WIDTH, SIDE, threads=5) if images else Floats()
    trainer.fit(data, batch_size=BATCH)
    return [np.median(each[WARM_UP:], 0).tolist() for each in (clock.outside, clock.exposed)]


def measure_all():
    # Paddle starts a thread for each copy of a plug-in's, which on another core may wait long.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    clock = Clock()
    return {name: measure(clock, *case) for name, case in CASES.items()}


def main():
    figures = in_a_fresh_process(Side("host time", measure_all, {}, simulated.variables()))
    print(
        f"| Batches | Python, ms | Operations | Estimate, ms (target {TARGET}) | After the read |"
    )
    print("|---|---|---|---|---|")
    for name in CASES:
        seconds, operations = figures[name][0]
        whole, exposed = (1000 * (own + count * LAUNCH) for own, count in figures[name])
        print(f"| {name} | {1000 * seconds:.1f} | {operations:.0f} | {whole:.1f} | {exposed:.1f} |")


if __name__ == "__main__":
    main()
