"""Two ranks with a sharded optimizer, async or geo, against our plain data-parallel step.

One job runs them all in turn, on one thread for each rank. The time is the slower rank's, from
the end of the first step to the end of the last. The rest of `fit` is given apart: it includes
handing the weights to the servers, and taking the optimizer's state back.
"""

import time
from functools import cache

from benchmarks import harness, mlp, peers
from tests import jobs

TARGET = 0.9
#: Rows in a rank's batch, and steps. The MLP has little arithmetic for each weight that travels.
SIZES = {"MLP of 1.3M weights": (256, 40), "small CNN": (64, 30), "CTR network": (512, 30)}
OPTIONS = {
    "sharded optimizer": ("DataParallel", {"shard_optimizer": True}),
    "async": ("ParameterServer", {"mode": "async"}),
    "geo": ("ParameterServer", {"mode": "geo"}),
    "data-parallel": ("DataParallel", {}),
}


def work(title, rows):
    """A function that builds the model, and its data."""
    import numpy as np

    from benchmarks.wide.work import conv_net
    from fleettrain.models import MultiSlotCTR

    if title == "CTR network":
        rng = np.random.default_rng(0)
        ids, dense = rng.zipf(1.3, (rows, 26)), rng.random((rows, 13), np.float32)
        return MultiSlotCTR, (dense, ids, (ids[:, 0] + (dense[:, 0] > 0.8)) % 2)
    if title == "small CNN":
        x, y = mlp.digits_like(rows, 3 * 48 * 48)
        return conv_net, (x.reshape(rows, 3, 48, 48), y)
    return lambda: mlp.paddle_mlp("cpu", (784, 1024, 512, 10)), mlp.digits_like(rows)


def rank(titles, repeats, device):
    import paddle

    from fleettrain import Callback, Trainer, strategies

    class Clock(Callback):
        def on_step_end(self, state):
            ends.append(time.perf_counter())

    ends = []

    def fit(build, data, name, size, steps):
        paddle.seed(0)
        kind, options = OPTIONS[name]
        strategy = getattr(strategies, kind)(**options)
        trainer = Trainer(build(), strategy=strategy, callbacks=[Clock()], device=device)
        whole, _ = peers.timed(lambda: trainer.fit(data, batch_size=size, max_steps=steps))
        seconds = ends[-1] - ends[-steps]
        step, rest = 1000 * seconds / (steps - 1), whole - seconds
        return {"seconds": seconds, "ms_per_step": step, "other_seconds": rest}

    results = {title: {name: [] for name in OPTIONS} for title in titles}
    for title in titles:
        size, steps = SIZES[title]
        build, data = work(title, 2 * size * steps)
        for name in OPTIONS:
            fit(build, data, name, size, 2)  # imports, connections and compiled kernels
        for name in [*OPTIONS] * repeats:
            results[title][name].append(fit(build, data, name, size, steps))
    return results


def comparisons(options):
    titles = [title for title in SIZES if harness.wanted(options, f"Two ranks, {title}")]

    @cache
    def job():
        from benchmarks.strategies import rank  # by a name that the ranks can import

        variables = [{**each, **peers.threads(1)} for each in jobs.rank_variables(2)]
        return jobs.call(rank, variables, titles, options.repeats, options.device, timeout=900)

    def result(title, name, turns):
        turn = turns.pop()
        return max((each[title][name][turn] for each in job()), key=lambda run: run["seconds"])

    def side(title, name, **more):
        turns = list(range(options.repeats))
        return harness.Side(name, result, {"title": title, "name": name, "turns": turns}, **more)

    *others, plain = OPTIONS
    for title in titles:
        for name in others:
            sides = [side(title, name), side(title, plain, target=TARGET)]
            yield harness.Comparison(
                f"Two ranks, {title}, {name}", sides, run=harness.in_this_process
            )


if __name__ == "__main__":
    harness.main(comparisons)
