"""A rank's script: strategies on two ranks, or `paddle.Model` in a job of its own.

benchmarks/strategies.py has those for which the peer has nothing alike.
"""

import json
import sys
from pathlib import Path

import paddle

from benchmarks.wide.work import WORK, Rows, seconds
from fleettrain import Trainer
from fleettrain.cpu import tuning
from fleettrain.strategies import DataParallel, Static

STRATEGIES = {
    "DataParallel": DataParallel,
    "local SGD": lambda: DataParallel(local_sgd_steps=4),
    "Static": Static,
}


def warm(works):
    return [times[-1] for times in seconds(works, 2)]


def ours(work):
    data = work.arrays()
    works = [
        lambda make=make: Trainer(work.build(), strategy=make()).fit(data, batch_size=work.size)
        for make in STRATEGIES.values()
    ]
    return dict(zip(STRATEGIES, warm(works), strict=True))


def theirs(work):
    rows = Rows(*work.arrays())
    return warm([lambda: work.peer().fit(rows, batch_size=work.size, log_freq=1000)])[0]


if __name__ == "__main__":
    side, path = sys.argv[1:]
    tuning.tune()
    if side == "theirs":
        paddle.distributed.init_parallel_env()
        paddle.distributed.init_parallel_env = lambda: None  # a second `paddle.Model` would fail
    times = {title: globals()[side](work) for title, work in WORK.items()}
    if paddle.distributed.get_rank() == 0:
        Path(path).write_text(json.dumps(times))
