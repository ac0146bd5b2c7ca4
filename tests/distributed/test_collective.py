"""Joining, counting and sending, over real ranks."""

import random
import signal
import threading
import time
import tracemalloc
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import paddle
import pytest

from fleettrain import Callback, Trainer
from fleettrain.compat import averaging
from fleettrain.compat.distributed import broadcast_in_pieces
from fleettrain.compat.store import Alerts, Counters
from fleettrain.distributed import appointment, meetings, messages
from fleettrain.distributed.collective import join
from fleettrain.distributed.environment import detect_role
from fleettrain.errors import ConfigError, NonFiniteError
from fleettrain.strategies.eager import all_reduce
from fleettrain.utils import tree
from fleettrain.utils.patching import patched
from tests import jobs, plain
from tests.launch.commands import until

ROUNDS, PARCELS = 300, 20
MATRIX = np.arange(600_600, dtype="float32").reshape(600, 1001)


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


@contextmanager
def noted(owner, *names):
    """Lists the calls of some methods in the main thread, which leaves out the heartbeat."""
    calls = []

    def noting(name, method):
        def call(*arguments):
            calls.extend([name] * (threading.current_thread() is threading.main_thread()))
            return method(*arguments)

        return call

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(patched(owner, name, noting(name, getattr(owner, name))))
        yield calls


def requests_of_a_meeting(seconds):
    group = join(detect_role(), "cpu")
    with noted(Counters, "add") as added, noted(Alerts, "subscribe") as subscribed:
        time.sleep(seconds * (group.rank == 1))
        group.count(1)
    return len(added + subscribed)


def meetings_of_each_step(overlap=False, trouble=lambda state: None):
    """Of eight steps, each with the boundary before it. Also the weights."""
    model, counts = plain.Branches(), []

    class Count(Callback):
        def around_backward(self, state):
            trouble(state)
            return nullcontext()

        def on_step_end(self, state):
            counts.append(len(calls))
            calls.clear()

    with (
        noted(meetings.Meetings, "meet") as calls,
        patched(all_reduce, "can_overlap", lambda device: overlap),
        patched(appointment, "_PROMPT", 60),  # however busy the machine is
    ):
        trainer = Trainer(model, plain.momentum(model), callbacks=[Count()], progress=False)
        trainer.fit(plain.classes(48), global_batch_size=6, shuffle=False)
    return counts, plain.weights(model)


def be_late(state):
    """Until the thread has excused this rank."""
    if state.step == 3 and state.rank == 1:
        with patched(appointment, "_PATIENCE", 0):
            until(lambda: state.group._appointment._open is None)


def call_alone(state):
    if state.step == 3 and state.rank == 1:
        state.group.barrier()


def count_after_mismatches():
    """A mismatch leaves alerts behind. They must not use up those that come later, and slowly."""
    group, wake, totals = join(detect_role(), "cpu"), meetings.Meetings._wake, []
    with patched(meetings.Meetings, "_wake", lambda *given: (time.sleep(0.02), wake(*given))):
        for odd in range(2):
            with pytest.raises(ConfigError, match="different calls"):
                group.count(1, *[True] * (group.rank == odd))
            totals += [group.count(number)[0] for number in range(5)]
    return totals


def share_a_matrix():
    matrix = paddle.to_tensor(MATRIX * join(detect_role(), "cpu").rank)
    with noted(paddle.distributed, "broadcast") as calls:
        broadcast_in_pieces(matrix, 2)
    return matrix.numpy(), len(calls)


class Poison(Callback):
    def on_gradients(self, state):
        state.gradients()[0].scale_(np.nan if state.step == 2 else 1)


def average_mixed_gradients():
    """Of a sum, which may share one gradient, of a transposed matrix, and of many small ones."""
    rank, shapes = join(detect_role(), "cpu").rank, [(3, 4)] * 2 + [(4, 3)] + [(2,)] * 5
    a, b, c, *small = parameters = [paddle.create_parameter(s, "float32") for s in shapes]
    factor = paddle.to_tensor(MATRIX[:3, :4] * rank)
    (((a + b) * factor).sum() + (c.T * factor).sum() + rank * sum(small).sum()).backward()
    with patched(averaging, "_SMALL", 12), patched(averaging, "_BUCKET", 5):
        averaging.average_gradients(parameters, 3)
    return [parameter.grad.numpy() for parameter in parameters]


def scenarios():
    found = {"counts": count_unevenly(), "parcels": send_parcels(), "matrix": share_a_matrix()}
    found["gradients"] = average_mixed_gradients()
    found["after mismatches"] = count_after_mismatches()
    found["requests"] = [requests_of_a_meeting(seconds) for seconds in (0.05, 3)]
    with patched(meetings, "_SPARE", 0), patched(meetings, "_PER_SECOND", 0):
        found["thrifty counts"] = count_unevenly()
        found["thrifty requests"] = requests_of_a_meeting(1)
    with pytest.raises(ConfigError, match=r"step's sum .* while rank 1 is at a barrier in fit"):
        meetings_of_each_step(trouble=call_alone)
    with pytest.raises(NonFiniteError, match="gradients are not finite at step 3"):
        Trainer(plain.mlp(), callbacks=[Poison()] * (detect_role().rank == 1)).fit(
            plain.classes(), batch_size=2
        )
    found["late"] = meetings_of_each_step(trouble=be_late)
    with patched(appointment, "_PATIENCE", 25):
        found["plain"], found["overlapped"] = map(meetings_of_each_step, (False, True))
    return found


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


def test_a_large_tensor_is_overwritten_piece_by_piece(ranks):
    for matrix, pieces in (found["matrix"] for found in ranks):
        assert np.array_equal(matrix, 2 * MATRIX) and pieces == 3


def test_gradients_are_averaged_in_place_or_in_buckets(ranks):
    expected = [MATRIX[:3, :4]] * 2 + [MATRIX[:3, :4].T] + [np.ones(2)] * 5
    for found in ranks:
        for gradient, mean in zip(found["gradients"], expected, strict=True):
            np.testing.assert_allclose(gradient, mean, 1e-6)


def test_ranks_are_still_woken_after_a_mismatch(ranks):
    assert [found["after mismatches"] for found in ranks] == [[0, 3, 6, 9, 12] * 2] * 3


def test_a_meeting_takes_a_few_requests_however_long_the_wait(ranks):
    for found in ranks:
        assert max(found["requests"]) <= 12 and found["thrifty requests"] <= 21


@pytest.mark.parametrize("name", ["plain", "overlapped"])
def test_a_step_holds_one_meeting(ranks, name):
    assert [found[name][0][1:] for found in ranks] == [[1] * 7] * 3


def test_the_ranks_meet_for_one_that_is_late_in_its_backward_pass(ranks):
    assert [found["late"][0][3] for found in ranks] == [2] * 3


@pytest.mark.parametrize("name", ["plain", "overlapped", "late"])
def test_the_weights_are_those_of_the_plain_loop_however_the_ranks_meet(ranks, name):
    model = plain.Branches()
    expected = plain.loop(model, plain.momentum(model), plain.classes(48), 6)
    for found in ranks:
        plain.assert_close(found[name][1], expected)


def test_an_array_of_objects_is_not_sent():
    with pytest.raises(TypeError, match="object array at 'tree/names'"):
        messages.Message({"names": np.array(["a", None])})


@pytest.mark.parametrize("name", ["counts", "thrifty counts"])
def test_every_rank_gets_the_sums_of_its_own_round_despite_signals(ranks, name):
    rounds = zip(*map(questions, range(3)), strict=True)
    expected = [list(map(sum, zip(*asked, strict=True))) for asked in rounds]
    assert [found[name] for found in ranks] == [expected] * 3


def join_only():
    join(detect_role(), "cpu")


def test_a_rank_that_never_starts_is_named():
    # Two jobs, of which one lacks its later ranks and the other its first.
    lonely = [jobs.rank_variables(3)[0], jobs.rank_variables(2)[1]]
    lonely = [{**own, "FLEETTRAIN_JOIN_TIMEOUT": "1"} for own in lonely]
    endings = jobs.run(jobs.command(join_only), lonely, timeout=120, check=False)
    for (code, output), name in zip(endings, ["rank 1, rank 2 did", "rank 0 at"], strict=True):
        assert code == 1 and f"PeerError: {name}" in output, output
