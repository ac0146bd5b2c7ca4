"""Ctrl-C during a step with tables, and during a call to the servers."""

import random
import signal

import numpy as np
import pytest

from fleettrain import Trainer
from fleettrain.models import SparseEmbedding
from fleettrain.sparse.service.remote import RemoteTable
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.protocol import Spec
from fleettrain.utils.patching import patched
from fleettrain.utils.signals import uninterrupted
from tests import jobs
from tests.sparse.service import connected, serving
from tests.sparse.towers import Towers, rows


def read_after_interrupts(count):
    rng, ids = random.Random(0), np.arange(6)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    with serving(count) as servers, connected(servers) as client:
        table = RemoteTable(client, "t", Spec(1))
        table.assign(ids, np.float32(ids[:, None]))
        for _ in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.004))
                while True:
                    client.ask(dict.fromkeys(range(count), ("meet", None)))
        return table.read(ids).ravel().tolist()


@pytest.mark.parametrize("servers", [1, 2])
def test_ctrl_c_at_any_moment_is_heeded_and_leaves_the_connections_working(servers):
    assert jobs.call(read_after_interrupts, [{}], servers, timeout=60) == [list(range(6))]


def test_ctrl_c_within_backward_comes_out_as_itself():
    def press(_):
        signal.raise_signal(signal.SIGINT)

    model = Towers(True)
    model.out.weight.register_hook(press)
    with pytest.raises(KeyboardInterrupt):
        Trainer(model, progress=False).fit(rows())


def test_ctrl_c_within_a_kernel_comes_out_of_evaluate_as_itself():
    data = np.arange(40_000).reshape(2, -1), np.arange(2)  # so the time goes into the kernel
    trainer, rng = (
        Trainer(SparseEmbedding(2), loss=lambda output, _: output.mean()),
        random.Random(0),
    )
    trainer.evaluate(data)

    def press_soon(*arguments):
        signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(1e-4, 1e-3))
        while True:
            distinct(*arguments)

    distinct, before = kernels.distinct, signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(10):
            with patched(kernels, "distinct", press_soon), pytest.raises(KeyboardInterrupt):
                trainer.evaluate(data)
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_a_second_ctrl_c_does_not_wait():
    presses = 0
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for _ in range(3):
            presses += 1
            signal.raise_signal(signal.SIGINT)
    assert presses == 2 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_nor_does_it_wait_for_a_request_that_began_after_the_first():
    waited = False
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            waited = True
    assert not waited and signal.getsignal(signal.SIGINT) is signal.default_int_handler
