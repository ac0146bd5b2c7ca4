"""Each click-log reader against pyarrow or per-line Python, and its memory as the file grows.

pyarrow can read only Criteo's format. The per-line reader gets a tenth of the text, and its time
counts tenfold.
"""

import random
import time
from itertools import islice

from benchmarks import harness
from benchmarks.click_text import FORMATS, python_batches
from benchmarks.ctr import arrow_batches
from fleettrain.data.plan import Plan

SPEED_MEGABYTES, SHARE = 200, 10
MEMORY_MEGABYTES = (100, 1000)


def write(path, name, megabytes):
    """Repeat 4 MB of lines, which no reader gains from, to keep the set-up short."""
    rng, text = random.Random(0), ""
    while len(text) < 4e6:
        text += FORMATS[name][0](rng) + "\n"
    with open(path, "w") as file:
        for _ in range(megabytes // 4):
            file.write(text)
    return str(path)


def measure(batches):
    """Time a full read of `batches()`, which yields labels, once its code is loaded."""
    list(islice(batches(), 1))
    started, cpu_started = time.perf_counter(), time.process_time()
    rows = clicks = 0
    for labels in batches():
        rows += len(labels)
        clicks += labels.tolist().count(1)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    rate = rows / seconds
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "rows_per_s": rate, "clicks": clicks}


def with_fleettrain(name, path, batch_size):
    reader, plan = FORMATS[name][2](path), Plan(batch_size, shuffle=True)
    return measure(lambda: (batch.data[-1] for batch in reader.batches(plan)))


def with_python(name, path, batch_size):
    parse = FORMATS[name][1]
    part = measure(lambda: (batch[-1] for batch in python_batches(path, parse, batch_size)))
    return part | {key: SHARE * part[key] for key in ("seconds", "cpu_seconds", "clicks")}


def with_pyarrow(name, path, batch_size):
    return measure(lambda: (batch[-1][:, 0] for batch in arrow_batches(path, batch_size)))


def comparisons(options):
    for name in FORMATS:
        for batch_size in (1024, 32) if options.extras else (1024,):
            if harness.wanted(options, title := f"Parsing {name}, batches of {batch_size}"):
                path = write(options.scratch / "parsing", name, SPEED_MEGABYTES)
                job = {"name": name, "path": path, "batch_size": batch_size}
                part = write(options.scratch / "parsing-part", name, SPEED_MEGABYTES // SHARE)
                sides = [
                    harness.Side("fleettrain, shuffled", with_fleettrain, job),
                    *[harness.Side("pyarrow, in order", with_pyarrow, job)] * (name == "Criteo"),
                    harness.Side(
                        "per-line Python, in order", with_python, {**job, "path": part}, target=10
                    ),
                ]
                yield harness.Comparison(title, sides, {"clicks": 0}, run=harness.in_this_process)

        if options.extras and harness.wanted(options, title := f"Reader memory, {name}"):
            sides = []
            for megabytes in MEMORY_MEGABYTES:
                path = write(options.scratch / f"parsing-{megabytes}", name, megabytes)
                arguments = {"name": name, "path": path, "batch_size": 256}
                sides.append(harness.Side(f"{megabytes} MB of text", with_fleettrain, arguments))
            yield harness.Comparison(title, sides, same={"peak_mb": 25}, repeats=1)


if __name__ == "__main__":
    harness.main(comparisons)
