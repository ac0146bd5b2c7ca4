"""What the meeting of each step costs the job's store, at 8, 64 and 256 ranks.

The clients are forks that run the real meetings and heartbeats, and sleep in place of a step. The
store has one thread, so its time per step bounds the delay that a meeting causes where each rank
has a core of its own. That share is an estimate: it leaves out the network, and the all-reduces.
"""

import argparse
import multiprocessing
import random
import signal
import statistics
import time

from fleettrain.compat.distributed import start_store
from fleettrain.compat.store import Alerts, Counters
from fleettrain.distributed.heartbeat import Heartbeat
from fleettrain.distributed.meetings import STALLED, Meetings
from fleettrain.distributed.network import close_to_other_hosts, reserved_port

STEP, SPREAD = 0.1, 0.01  # seconds; ranks finish a step within `SPREAD` of each other
FORK = multiprocessing.get_context("fork")


class Counted:
    """A connection that counts its requests."""

    def __init__(self, connection):
        self.connection, self.requests = connection, 0

    def __getattr__(self, name):
        self.requests += name != "wait"
        return getattr(self.connection, name)


def rank_process(master, rank, size, steps, gate, results):
    gate.wait()
    store, alerts = Counted(Counters(master)), Counted(Alerts(master, STALLED / 2))
    heartbeat = Heartbeat(Counters(master), rank, size)
    meetings, rng, times = Meetings(store, alerts, heartbeat, size), random.Random(rank), []
    gate.wait()
    for _ in range(steps):
        time.sleep(STEP - rng.uniform(0, SPREAD))
        arrived = time.monotonic()
        with heartbeat.waiting():
            assert meetings.meet("is at a step", 1) == size
        times.append((arrived, time.monotonic()))
    gate.wait()
    results.put((store.requests + alerts.requests, times))


def store_process(size, steps):
    master = "127.0.0.1", reserved_port(size)
    gate, results = FORK.Barrier(size + 1, timeout=120), FORK.Queue()
    for rank in range(size):
        arguments = master, rank, size, steps, gate, results
        FORK.Process(target=rank_process, args=arguments, daemon=True).start()
    start_store(0, master)
    close_to_other_hosts(master[1])
    gate.wait()
    gate.wait()
    began = time.process_time()
    gate.wait()
    busy = (time.process_time() - began) / steps
    requests, times = zip(*(results.get(timeout=120) for _ in range(size)), strict=True)
    delay = statistics.median(
        max(left for _, left in step) - max(arrived for arrived, _ in step)
        for step in zip(*times, strict=True)
    )
    print(
        f"| {size} | {sum(requests) / size / steps:.1f} | {1000 * busy:.2f} ms "
        f"| {busy / STEP:.1%} | {1000 * delay:.2f} ms |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Paddle's handler can hang in a fork
    print(
        "| Ranks | Requests per rank and step | The store's time per step, with heartbeats "
        "| Share of a 100 ms step (estimate) | Delay with all ranks on this machine |\n"
        "|---|---|---|---|---|",
        flush=True,
    )
    for size in options.ranks:  # a process can hold only one store
        (process := FORK.Process(target=store_process, args=(size, options.steps))).start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
