"""The CPU time of a training step of `Bert` on real tokens only, and on the padded batch.

    python -m benchmarks.bert

The model has MiniLM-L6's sizes, and the rows have about the lengths of short questions.
"""

import time

import numpy as np

from fleettrain import Trainer
from fleettrain.models import Bert
from fleettrain.models.bert import model as bert
from fleettrain.models.bert.tokens import Packed, Padded
from fleettrain.utils.patching import patched

ROWS, STEPS = 32, 5


def main():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(2.6, 0.5, ROWS).astype(int) + 2
    mask = np.arange(lengths.max()) < lengths[:, None]
    data = rng.integers(1, 30522, mask.shape) * mask, rng.integers(77, size=ROWS)
    trainer = Trainer(Bert(77, hidden_size=384, num_hidden_layers=6), progress=False)
    print(f"{ROWS} rows of up to {lengths.max()} tokens, of which {mask.mean():.0%} are real")
    for kind in (Packed, Padded):
        with patched(bert, "Packed", kind):
            trainer.fit(data)
            start = time.process_time()
            trainer.fit(data, epochs=STEPS)
        print(f"{kind.__name__}: {(time.process_time() - start) / STEPS:.2f} s of CPU a step")


if __name__ == "__main__":
    main()
