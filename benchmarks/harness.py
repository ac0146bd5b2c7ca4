"""Runs the sides of a comparison in turn, each in a fresh process, and reports the medians.

A benchmark module defines `comparisons(options)`, which yields `Comparison`s, and ends with
`harness.main(comparisons)`. A side is a module-level function that takes JSON arguments, does the
work once and returns a dict with its `seconds` and any other numbers, such as a final loss.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import report

ROOT = Path(__file__).parent.parent
Figures = dict[str, float]


@dataclass
class Side:
    name: str
    function: Callable[..., Figures]
    arguments: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable
    target: float | None = None  # how many times faster than this side fleettrain should be
    extra: bool = False  # whether it runs only with --extras
    cold: bool = False  # whether it runs once, and finds no compiled kernels
    floor: bool = False  # whether it does only a part of the work, and so learns nothing


def in_a_fresh_process(side: Side) -> Figures:
    module = sys.modules[side.function.__module__].__spec__
    assert module, "run a benchmark with python -m"
    with tempfile.TemporaryDirectory() as folder:
        result, cache = Path(folder, "result"), {"NUMBA_CACHE_DIR": folder} if side.cold else {}
        call = [module.name, side.function.__name__, json.dumps(side.arguments), result]
        done = subprocess.run(
            [side.python, "-m", "benchmarks.harness", *call],
            env={**os.environ, "PYTHONPATH": str(ROOT), **side.variables, **cache},
            capture_output=True,
            text=True,
            timeout=1800,
        )
        if done.returncode:
            raise RuntimeError(f"{side.name} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return json.loads(result.read_text())


def in_this_process(side: Side) -> Figures:
    """For sides that leave nothing behind, and take less time than starting Python."""
    return side.function(**side.arguments)


@dataclass
class Comparison:
    title: str
    sides: list[Side]  # fleettrain first
    #: Figures that must agree with fleettrain's, and by how much they may differ.
    same: dict[str, float] = field(default_factory=dict)
    #: Whether a peer is known to learn less, so that a difference costs only its ratio.
    may_differ: bool = False
    repeats: int | None = None  # fewer than --repeats, for slow work
    run: Callable[[Side], Figures] = in_a_fresh_process


def compare(comparison: Comparison, repeats: int, extras: bool) -> list[dict[str, Any]]:
    sides = [side for side in comparison.sides if extras or not side.extra]
    all_runs: list[list[Figures]] = [[] for _ in sides]
    for _ in range(min(repeats, comparison.repeats or repeats)):
        for side, runs in zip(sides, all_runs, strict=True):
            if not (side.cold and runs):
                runs.append(comparison.run(side))
    rows: list[dict[str, Any]] = []
    for side, runs in zip(sides, all_runs, strict=True):
        seconds = [run["seconds"] for run in runs]
        figures = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        ours = rows[0]["figures"] if rows else figures
        same = {} if side.floor else comparison.same
        differs = [n for n, gap in same.items() if not abs(figures[n] - ours[n]) <= gap]
        rows.append(
            {
                "work": comparison.title,
                "side": side.name,
                "figures": figures,
                "spread": [min(seconds), max(seconds)],
                # Times say nothing about sides that did different work.
                "ratio": figures["seconds"] / ours["seconds"] if rows and not differs else None,
                "target": side.target,
                "differs": differs,
            }
        )
    return rows


def wanted(options: argparse.Namespace, title: str) -> bool:
    """Whether --only lets a comparison run. Ask before writing its data."""
    return any(part.lower() in title.lower() for part in options.only)


def main(*sources: Callable[[argparse.Namespace], Iterable[Comparison]]) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the titles to run")
    parser.add_argument("--extras", action="store_true", help="add weaker peers and more shapes")
    parser.add_argument("--no-cold", action="store_true", help="leave out the runs that compile")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files in class folders")
    parser.add_argument("--banking77", type=Path, help="a folder with Banking77's train.csv")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--old-python",
        default=ROOT / ".venv-2.6-cpu/bin/python",
        help="a Python with paddlepaddle==2.6.2, for Paddle's own server",
    )
    options, results, started, unfair = parser.parse_args(), [], time.monotonic(), False
    print(report.HEADER, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)  # for generated data
        for comparison in (comparison for source in sources for comparison in source(options)):
            if wanted(options, comparison.title):
                comparison.sides = [s for s in comparison.sides if not (s.cold and options.no_cold)]
                results += (rows := compare(comparison, options.repeats, options.extras))
                print(*report.lines(rows), sep="\n", flush=True)
                unfair |= any(row["differs"] for row in rows) and not comparison.may_differ
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))
    print(f"That took {time.monotonic() - started:.0f} s.", file=sys.stderr)
    if unfair:
        sys.exit("The sides did not learn equally well.")


if __name__ == "__main__":
    name, function, arguments, path = sys.argv[1:]
    figures = getattr(importlib.import_module(name), function)(**json.loads(arguments))
    # ru_maxrss of this process would start from its parent's size.
    own = next(x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    figures.setdefault("peak_mb", max(int(own.split()[1]), children) / 1024)
    Path(path).write_text(json.dumps(figures))
