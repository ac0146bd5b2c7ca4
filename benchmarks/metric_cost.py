"""What accuracy adds to a step: CPU time, and peak memory.

python -m benchmarks.metric_cost
"""

import time
from functools import partial

import paddle

from benchmarks.predict_memory import peak
from fleettrain.core.loss import Loss, StepOutput
from fleettrain.distributed.group import Group
from fleettrain.metrics.tracker import MetricTracker

CASES = {"a small classifier": ([32, 10], 20_000), "a language model": ([16, 128, 32_000], 5)}


def count(outcome, steps):
    tracker = MetricTracker(["accuracy"], Group(), Loss(None, None))
    began = time.process_time()
    for _ in range(steps):
        tracker.add(outcome, len(outcome.label))
    tracker.values()
    return (time.process_time() - began) / steps


def main():
    for name, (shape, steps) in CASES.items():
        outcome = StepOutput(None, paddle.rand(shape), paddle.randint(0, shape[-1], shape[:-1]))
        seconds = min(count(outcome, steps) for _ in range(3))
        _, grown = peak(partial(count, outcome, 1))
        print(f"{name} {shape}: {1000 * seconds:.4g} ms a step, +{grown:.0f} MB")


if __name__ == "__main__":
    main()
