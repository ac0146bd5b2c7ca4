"""Joining, counting and sending, over real ranks."""

import random
import signal
import time
import tracemalloc

import numpy as np
import pytest

from fleettrain.distributed import messages
from fleettrain.distributed.collective import join
from fleettrain.distributed.environment import detect_role
from fleettrain.utils import tree
from fleettrain.utils.patching import patched
from tests import jobs

ROUNDS, PARCELS = 300, 20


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


def parcel(rank, seed):
    """A tree of any size, from nothing to many pieces."""
    rng = np.random.default_rng([rank, seed])
    kinds = rng.choice(["bool", "uint8", "float16", "float32", "int64"], rng.integers(4))
    shapes = [rng.integers(30, size=rng.integers(3)) for _ in kinds]
    arrays = [np.asarray(rng.normal(99, 9, s), k).T for s, k in zip(shapes, kinds, strict=True)]
    for array in arrays:
        array.flags.writeable = False
    return {"arrays": arrays, 7: ("é" * rng.integers(99), None)} if rng.integers(5) else None


def send_parcels():
    group, seeds = join(detect_role(), "cpu"), range(PARCELS)
    with patched(messages, "PIECE", 200):
        gathered = [group.gather(parcel(group.rank, seed)) for seed in seeds]
        sent = [group.broadcast(parcel(group.rank, seed), seed % 3) for seed in seeds]
    large = [np.arange(2**21) for _ in range(2 * (group.rank == 0))]
    tracemalloc.start()
    large = group.broadcast(large)
    peak = tracemalloc.get_traced_memory()[1] - 2**25 * (group.rank > 0)
    tracemalloc.stop()
    return gathered, sent, peak, [np.array_equal(each, np.arange(2**21)) for each in large]


def scenarios():
    return {"counts": count_unevenly(), "parcels": send_parcels()}


@pytest.fixture(scope="module")
def ranks():
    return jobs.call(scenarios, 3)


def test_trees_arrive_whole_wherever_the_pieces_are_cut(ranks):
    for gathered, sent, _, _ in (found["parcels"] for found in ranks):
        for seed in range(PARCELS):
            expected = [parcel(rank, seed) for rank in range(3)]
            assert tree.pack(gathered[seed]) == tree.pack(expected)
            assert tree.pack(sent[seed]) == tree.pack(expected[seed % 3])


def test_a_broadcast_needs_a_few_pieces_of_memory_beside_its_result(ranks):
    for _, _, peak, equal in (found["parcels"] for found in ranks):
        assert equal == [True, True] and peak < 4 * messages.PIECE


def test_an_array_of_objects_is_not_sent():
    with pytest.raises(TypeError, match="object array at 'tree/names'"):
        messages.Message({"names": np.array(["a", None])})


def test_every_rank_gets_the_sums_of_its_own_round_despite_signals(ranks):
    rounds = zip(*map(questions, range(3)), strict=True)
    expected = [list(map(sum, zip(*asked, strict=True))) for asked in rounds]
    assert [found["counts"] for found in ranks] == [expected] * 3


def join_only():
    join(detect_role(), "cpu")


def test_a_rank_that_never_starts_is_named():
    # Two jobs, of which one lacks its later ranks and the other its first.
    lonely = [jobs.rank_variables(3)[0], jobs.rank_variables(2)[1]]
    lonely = [{**own, "FLEETTRAIN_JOIN_TIMEOUT": "1"} for own in lonely]
    endings = jobs.run(jobs.command(join_only), lonely, timeout=120, check=False)
    for (code, output), name in zip(endings, ["rank 1, rank 2 did", "rank 0 at"], strict=True):
        assert code == 1 and f"PeerError: {name}" in output, output
