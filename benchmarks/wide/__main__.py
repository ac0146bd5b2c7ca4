"""Every call, kind of data, callback, model and strategy beside a peer, on untuned shapes.

Both sides run in one process, so the peer gets the CPU tuning too. A case is a name, our work and
the peer's. Each group of cases ends with a row for docs/performance.md.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.harness import ROOT
from benchmarks.wide import calls, loops, options, readers, tables, texts
from benchmarks.wide.work import WORK, Result, seconds


def on_work(source, work, folder):
    return source(work, (str(folder / str(number)) for number in itertools.count()))


def timed(cases, folder, arguments):
    for name, *sides in cases(folder):
        if arguments.case in name:
            yield Result(name, *seconds(sides, arguments.repeats))


def on_two_ranks(side, folder):
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2", "--"]
    script = [Path(__file__).with_name("ranks.py"), side, "times.json"]
    job = {"env": {**os.environ, "PYTHONPATH": str(ROOT)}, "cwd": folder, "timeout": 1800}
    done = subprocess.run([*launch, *script], capture_output=True, text=True, **job)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(Path(folder, "times.json").read_text())


def two_ranks(folder, arguments):
    sides = ("ours", "theirs")
    rounds = [[on_two_ranks(side, folder) for side in sides] for _ in range(arguments.repeats)]
    for title, strategies in rounds[0][0].items():
        for name in strategies:
            pairs = [(ours[title][name], theirs[title]) for ours, theirs in rounds]
            yield Result(f"fit, {title}, {name}", *zip(*pairs, strict=True))


def growth(folder, repeats):
    for kind, factor in readers.growth(folder, repeats):
        print(f"10x the rows: {kind:24} {factor:5.1f}x the time", flush=True)
    script = "import paddle, time; began = time.time(); from fleettrain import Trainer"
    command = [sys.executable, "-c", f"{script}; print(time.time() - began)"]
    took = statistics.median(float(subprocess.check_output(command)) for _ in range(repeats))
    print(f"import after Paddle: {took:.3f} s")


SOURCES = {"calls": calls.on_data, "files": calls.on_files, "options": options.with_options}
CASES = {
    **{
        f"{kind}, {title}": partial(on_work, source, work)
        for kind, source in SOURCES.items()
        for title, work in WORK.items()
    },
    "readers": readers.cases,
    "tables": tables.cases,
    "texts": texts.cases,
    "loops": loops.cases,
}
GROUPS = {**{name: partial(timed, cases) for name, cases in CASES.items()}, "2 ranks": two_ranks}


def summary(group, results):
    ratios = [result.ratio for result in results]
    slower = "; ".join(f"{r.name} ({r.ratio:.2f}x)" for r in results if r.verdict == "SLOWER")
    return report.row(group, f"{min(ratios):.1f}x to {max(ratios):.1f}x", slower)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    names = [*GROUPS, "growth"]
    parser.add_argument("--only", nargs="+", default=[""], help=f"parts of the names in {names}")
    parser.add_argument("--case", default="", help="run the cases with this in their name")
    arguments, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for group in (name for name in names if any(part in name for part in arguments.only)):
        with tempfile.TemporaryDirectory() as scratch:
            if group == "growth":
                growth(Path(scratch), arguments.repeats)
                continue
            results = []
            for result in GROUPS[group](Path(scratch), arguments):
                print(f"{group:16} {result}", flush=True)
                results.append(result)
            rows += [summary(group, results)] if results else []
    print("", *rows, sep="\n")


if __name__ == "__main__":
    main()
