"""What `Checkpoint` costs as a model and a run grow.

python -m benchmarks.checkpoint_growth              its time, at ten times the epochs
fleetrun --nproc_per_node 2 benchmarks/checkpoint_growth.py FOLDER
    each rank's peak memory; run it again to measure a resume
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import paddle

from benchmarks.table_memory import resident
from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint


def fit(model, width, epochs, callbacks):
    x = np.random.default_rng(0).random((8, width), np.float32)
    data = x, np.arange(8) % 2
    optimizer = paddle.optimizer.Adam(1e-5, parameters=model.parameters())
    trainer = Trainer(model, optimizer, callbacks=callbacks, progress=False)
    trainer.fit(data, data, epochs=epochs, global_batch_size=4)
    return trainer


def extra_seconds(epochs):
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for callbacks in [], [Checkpoint(folder)]:
            start = time.perf_counter()
            fit(paddle.nn.Linear(8, 2), 8, epochs, callbacks)
            seconds.append(time.perf_counter() - start)
    return seconds[1] - seconds[0]


def memory(folder, width=1024, layers=32):
    with tempfile.TemporaryDirectory() as warm_up:  # for imports and first allocations
        fit(paddle.nn.Linear(width, width), width, 1, [Checkpoint(warm_up)])
    resumes = Path(folder).exists()
    before = resident("VmRSS")
    model = paddle.nn.Sequential(*[paddle.nn.Linear(width, width) for _ in range(layers)])
    trainer = fit(model, width, 4 if resumes else 2, [Checkpoint(folder, keep=1)])
    size = 4 * layers * width * (width + 1)
    peak = (resident("VmHWM") - before) / size
    print(f"rank {trainer.rank}, {resumes=}: {peak:.1f} times the model's {size / 1e6:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        memory(sys.argv[1])
    else:
        _, few, many = map(extra_seconds, (5, 100, 1000))
        print(f"100 epochs: +{few:.2f} s, 1,000 epochs: +{many:.2f} s, {many / few:.1f} times")
