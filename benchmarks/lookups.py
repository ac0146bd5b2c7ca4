"""Models that look up 26 slots one by one, against one look-up for all, on a server."""

import statistics
import time

import numpy as np
import psutil

from benchmarks import harness, peers
from tests import jobs
from tests.strategies.ps_jobs import with_servers

SLOTS, DIM, BATCH, STEPS, ROUNDS = 26, 16, 512, 20, 4
WAYS = ("one_lookup", "each_slot", "each_table")


def network(way, hidden):
    import paddle
    from paddle import nn

    from fleettrain.models import SparseEmbedding

    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            count = SLOTS if way == "each_table" else 1
            self.tables = nn.LayerList([SparseEmbedding(DIM) for _ in range(count)])
            sizes = [SLOTS * DIM, *hidden]
            pairs = zip(sizes, hidden, strict=False)
            layers = [part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())]
            self.deep = nn.Sequential(*layers, nn.Linear(sizes[-1], 2))

        def forward(self, ids):
            if way == "one_lookup":
                return self.deep(self.tables[0](ids).flatten(1))
            tables = list(self.tables)
            rows = [tables[slot % len(tables)](ids[:, slot]) for slot in range(SLOTS)]
            return self.deep(paddle.concat(rows, 1))

    return Network()


def cpu_seconds():
    """Of every process of the job."""
    return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().parent().children())


def process(hidden):
    """The models take turns, so that a change in the machine's load falls on all of them."""
    from fleettrain import Callback, Trainer

    class Clock(Callback):
        def on_step_end(self, state):
            marks.append(time.perf_counter())
            if len(marks) in (3, STEPS + 3):
                cpu.append(cpu_seconds())

    rng, rows = np.random.default_rng(0), BATCH * (STEPS + 3)
    ids = rng.zipf(1.1, (rows, SLOTS)) % 100_000 + 100_000 * np.arange(SLOTS)
    data = ids, rng.integers(2, size=rows)
    options = {"device": "cpu", "progress": False}
    trainers = {way: Trainer(network(way, hidden), callbacks=[Clock()], **options) for way in WAYS}
    walls, cpus = ({way: [] for way in WAYS} for _ in range(2))
    for way in WAYS * ROUNDS:
        marks, cpu = [], []
        trainers[way].fit(data, batch_size=BATCH)
        walls[way] += list(np.diff(marks[2:]))
        cpus[way].append((cpu[1] - cpu[0]) / STEPS)
    wall = {way: statistics.median(walls[way]) for way in WAYS}
    return {
        "seconds": wall["one_lookup"] * STEPS,
        **{f"{way}_ms": 1000 * wall[way] for way in WAYS},
        **{f"{way}_ratio": wall[way] / wall["one_lookup"] for way in WAYS[1:]},
        **{f"{way}_cpu_ratio": sum(cpus[way]) / sum(cpus["one_lookup"]) for way in WAYS[1:]},
    }


def on_a_server(hidden):
    return jobs.call(process, with_servers(1, 1, **peers.threads(1)), hidden, timeout=600)[1]


def comparisons(options):
    for hidden in ([400, 400, 400], [64]):
        title = (
            f"Look-ups by slot, 1 server and 1 worker, layers of {hidden} (target: 1.5x or less)"
        )
        side = harness.Side("on a server", on_a_server, {"hidden": hidden}, peers.threads(1))
        # What is left without any request is Python's and Paddle's cost for 26 calls of a layer.
        alone = harness.Side("in one process", process, {"hidden": hidden}, peers.threads(1))
        yield harness.Comparison(title, [side, alone], repeats=1)


if __name__ == "__main__":
    harness.main(comparisons)
