"""The CTR network on one server and two workers, against Paddle 2.6.2's own server."""

import math
import time

import psutil

from benchmarks import harness, peers
from benchmarks.ctr import BATCH, ROWS, click_logs
from benchmarks.paddle_server import with_paddle_server
from tests import jobs
from tests.strategies.ps_jobs import with_servers


def load_on_server():
    """The server's CPU seconds so far, and the bytes that have crossed loopback."""
    siblings = psutil.Process().parent().children()
    server = next(p for p in siblings if p.environ().get("TRAINING_ROLE") == "PSERVER")
    return sum(server.cpu_times()[:2]), psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def process(train, val, mode):
    """As on the other side, the clock starts once the processes have met."""
    import paddle

    from fleettrain import Trainer
    from fleettrain.data import Criteo
    from fleettrain.models import MultiSlotCTR
    from fleettrain.strategies import ParameterServer

    paddle.seed(0)
    trainer = Trainer(MultiSlotCTR(), strategy=ParameterServer(mode), device="cpu")
    trainer.fit(Criteo(train), epochs=0)
    before, own = load_on_server(), time.process_time()
    seconds, _ = peers.timed(lambda: trainer.fit(Criteo(train), batch_size=BATCH))
    after, own = load_on_server(), time.process_time() - own
    steps = math.ceil(ROWS / BATCH)  # of both workers together
    return {
        "seconds": seconds,
        "auc": trainer.evaluate(Criteo(val), BATCH)["auc"],
        "worker_ms_per_step": 2000 * own / steps,
        "server_ms_per_step": 1000 * (after[0] - before[0]) / steps,
        "mb_per_step": (after[1] - before[1]) / steps / 1e6,
    }


def with_fleettrain(train, val, mode):
    # With these variables the processes are not forks, and so are this one's children.
    job = with_servers(1, 2, **peers.threads(1))
    return jobs.call(process, job, train, val, mode, timeout=1500)[1]


def with_paddle(train, val):
    return with_paddle_server(train, val, BATCH)


def comparisons(options):
    title = "CTR network, 1 server and 2 workers"
    if options.device != "cpu" or not harness.wanted(options, title):
        return  # Paddle's server trains on the CPU
    files, one = click_logs(options), peers.threads(1)
    tuned = {**one, "MKL_DEBUG_CPU_TYPE": peers.MKL} if peers.MKL else one
    peer = {"function": with_paddle, "arguments": files, "python": options.old_python}
    sides = [
        harness.Side("fleettrain, async", with_fleettrain, {**files, "mode": "async"}, one),
        harness.Side(
            "fleettrain, sync", with_fleettrain, {**files, "mode": "sync"}, one, extra=True
        ),
        harness.Side("Paddle's server, tuned", variables=tuned, **peer),
        harness.Side("Paddle's server, stock", variables=one, extra=True, **peer),
    ]
    yield harness.Comparison(title, sides, same={"auc": 0.01}, may_differ=True)


if __name__ == "__main__":
    harness.main(comparisons)
