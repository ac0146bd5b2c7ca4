"""Joining and counting, over real ranks."""

import random
import signal
import time

from fleettrain.distributed.collective import join
from fleettrain.distributed.environment import detect_role
from tests import jobs

ROUNDS = 300


def questions(rank):
    shapes, own = random.Random(0), random.Random(rank + 1)
    for _ in range(ROUNDS):
        flags = [own.random() < 0.5 for _ in range(shapes.randrange(3))]
        yield own.choice([0, 1, own.getrandbits(32)]), *flags


def count_unevenly():
    group, answers = join(detect_role(), "cpu"), []
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)  # Paddle's store fails on a handled signal
    for question in questions(group.rank):
        time.sleep(random.choice([0, 0, 0, 0.002]))
        answers.append(group.count(*question))
    signal.setitimer(signal.ITIMER_REAL, 0)
    group.barrier()
    return answers


def test_every_rank_gets_the_sums_of_its_own_round_despite_signals():
    rounds = zip(*map(questions, range(3)), strict=True)
    expected = [list(map(sum, zip(*asked, strict=True))) for asked in rounds]
    assert jobs.call(count_unevenly, 3) == [expected] * 3


def join_only():
    join(detect_role(), "cpu")


def test_a_rank_that_never_starts_is_named():
    # Two jobs, of which one lacks its later ranks and the other its first.
    lonely = [jobs.rank_variables(3)[0], jobs.rank_variables(2)[1]]
    lonely = [{**own, "FLEETTRAIN_JOIN_TIMEOUT": "1"} for own in lonely]
    endings = jobs.run(jobs.command(join_only), lonely, timeout=120, check=False)
    for (code, output), name in zip(endings, ["rank 1, rank 2 did", "rank 0 at"], strict=True):
        assert code == 1 and f"PeerError: {name}" in output, output
