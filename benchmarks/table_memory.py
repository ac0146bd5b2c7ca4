"""The peak memory of a table that grows to 20 million rows, over the bytes of what it holds."""

import time
from pathlib import Path

import numpy as np

from benchmarks import harness

ROWS, WAITING, BATCH = 20_000_000, 5_000_000, 20_000


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def grow(dim, kind):
    from fleettrain.sparse.table.rules import STATE, Rule
    from fleettrain.sparse.table.table import Spec, Table

    table, rng = Table(Spec(dim, init_scale=0.01)), np.random.default_rng(0)
    table.restart(len(STATE[kind]))
    rule = Rule(kind, 0.01, beta1=0.9, beta2=0.999, epsilon=1e-8)
    grads = np.ones((BATCH, dim), np.float32)
    before, start = resident("VmRSS"), time.perf_counter()
    for _ in range(ROWS // BATCH):
        table.update(rng.integers(-(2**63), 2**63, BATCH), grads, rule)
    seconds = time.perf_counter() - start
    assert len(table) == ROWS
    contents = ROWS * (8 + 4 * dim * (1 + table.slots))
    return {"seconds": seconds, "peak_over_contents": (resident("VmHWM") - before) / contents}


def wait():
    """Ids that occur once each, so that none gets a row."""
    from fleettrain.sparse.table.table import Spec, Table

    table, rng = Table(Spec(16, min_count=2)), np.random.default_rng(0)
    table.count(np.arange(BATCH), np.ones(BATCH, np.uint32))
    before, start = resident("VmRSS"), time.perf_counter()
    for _ in range(WAITING // BATCH):
        table.count(rng.integers(-(2**63), 2**63, BATCH), np.ones(BATCH, np.uint32))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak_bytes_per_id": (resident("VmHWM") - before) / WAITING}


def comparisons(options):
    for dim, kind in ((16, "adam"), (8, "adagrad"), (8, "sgd")):
        title = f"Table memory: {ROWS:,} rows of {dim}, {kind} (target: 1.5x the contents or less)"
        side = harness.Side("fleettrain", grow, {"dim": dim, "kind": kind})
        yield harness.Comparison(title, [side], repeats=1)
    title = f"Table memory: {WAITING:,} ids that wait for a row"
    yield harness.Comparison(title, [harness.Side("fleettrain", wait, {})], repeats=1)


if __name__ == "__main__":
    harness.main(comparisons)
