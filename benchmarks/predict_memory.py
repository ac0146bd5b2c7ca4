"""The peak memory of prediction, on each rank. Run it alone, or launched on several ranks.

python -m benchmarks.predict_memory
"""

import tempfile
from pathlib import Path

import numpy as np
import paddle

from benchmarks.table_memory import resident
from fleettrain import Trainer

ROWS, WIDTH = 20_000, 256


def peak(work):
    """What `work` returns, and by how many megabytes the process grew at most."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return work(), (resident("VmHWM") - before) / 1e6


def main():
    trainer = Trainer(paddle.nn.Linear(8, WIDTH))
    x = np.random.default_rng(0).random((10 * ROWS, 8), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        ways = {
            "predict_batches": lambda x: sum(map(len, trainer.predict_batches(x, 256))),
            "to=parquet": lambda x: trainer.predict(x, 256, to=f"{folder}/out.parquet"),
        }
        for name, way in ways.items():
            way(x[:2000])  # imports and first allocations
            few, many = (peak(lambda n=n, way=way: way(x[:n]))[1] for n in (ROWS, 10 * ROWS))
            print(f"rank {trainer.rank} {name}: +{few:.0f} MB, then at 10x the rows +{many:.0f} MB")
    result, grown = peak(lambda: trainer.predict(x, 256))
    size = result.nbytes / 1e6
    print(f"rank {trainer.rank} predict: {grown / size:.2f}x its result of {size:.0f} MB")


if __name__ == "__main__":
    main()
