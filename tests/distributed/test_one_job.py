"""Ranks that are in different calls, or from different jobs, say so."""

import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from fleettrain import Trainer
from fleettrain.distributed import fingerprint, joining
from fleettrain.distributed.collective import join
from fleettrain.distributed.environment import detect_role
from fleettrain.errors import ConfigError
from tests import jobs, plain
from tests.launch.commands import launch, until


def refusal(action, kind=ConfigError):
    with pytest.raises(kind) as caught:
        action()
    return str(caught.value)


def enter(group, *names, then=lambda: None):
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(group.call(name))
        then()


def mismatches(group):
    """What rank 1 does, what the others do, and how the error tells the two apart."""
    return [
        (
            lambda: enter(group, "predict"),
            lambda: enter(group, "evaluate"),
            "rank 0 calls evaluate(), while rank 1 calls predict()",
        ),
        (
            lambda: enter(group, "fit", "save"),
            lambda: enter(group, "fit", then=lambda: group.count(1, True)),
            "in fit(), while rank 1 calls save() in fit()",
        ),
        (lambda: group.gather(1), lambda: group.sum([1, 2, 3]), "rank 1 is at a gather"),
        (lambda: group.sum([1]), lambda: group.sum([1, 2]), "rank 0 is at a sum of 2"),
        (lambda: group.count(1), lambda: group.count(1, True), "rank 1 is at a count with 0"),
        (lambda: group.broadcast(1, 1), lambda: group.broadcast(1), "broadcast from rank 1"),
    ]


def strangers(role):
    """This process comes to the running job once more, as a rank of other jobs."""
    master = joining.resolve(role.master)

    def come(as_role=role, script=fingerprint._SCRIPT, **variables):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(joining, "_stores", {})
            patch.setattr(fingerprint, "_SCRIPT", script)
            for name, value in variables.items():
                patch.setenv(name, value)
            return refusal(lambda: joining.await_ranks(as_role, master))

    return {
        "already has a rank 1": come(),
        "world size": come(replace(role, world_size=4, rank=3)),
        "job id": come(FLEETTRAIN_JOB_ID="other"),
        "secret": come(FLEETTRAIN_TOKEN="other"),
        "script": come(script=b"other"),
        "list of endpoints": come(replace(role, workers=("a:1", "a:2", "a:3"))),
    }


def disagree():
    group, found = join(role := detect_role(), "cpu"), {"mismatches": [], "sums": []}
    for odd, usual, expected in mismatches(group):
        found["mismatches"].append([expected, refusal(odd if group.rank == 1 else usual)])
        found["sums"].append(group.count(group.rank)[0])
    if group.rank == 1:
        found["strangers"] = strangers(role)
    for slow in range(group.size):  # long waits in a row are no mismatch
        time.sleep(0.7 * (group.rank == slow))
        found["sums"].append(group.sum([group.rank])[0])
    if group.rank == 0:
        found["alone"] = refusal(lambda: enter(group, "save"))
    return found


@pytest.fixture(scope="module")
def ranks():
    return jobs.call(disagree, [own | {"FLEETTRAIN_JOB_ID": "a"} for own in jobs.rank_variables(3)])


def test_every_rank_names_the_calls_that_differ(ranks):
    for found in ranks:
        for expected, message in found["mismatches"]:
            assert expected in message and "on every rank" in message


def test_the_group_stays_usable_after_mismatches_and_strangers(ranks):
    assert [found["sums"] for found in ranks] == [[3] * 9] * 3


def test_a_rank_of_another_job_is_told_what_differs(ranks):
    for expected, message in ranks[1]["strangers"].items():
        assert expected in message and "another job" in message


def test_a_call_after_the_others_have_finished_is_named(ranks):
    assert "has ended" in ranks[0]["alone"] and "save(): call it on every" in ranks[0]["alone"]


def save_on(rank):
    joining.expect(role := detect_role())
    Path(f"ready{role.rank}").touch()
    until(lambda: len(list(Path().glob("ready*"))) == role.world_size)
    if role.rank == int(rank):
        with joining.first_call("save"):
            join(role, "cpu")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_first_call_on_one_rank_is_named(rank):
    arguments = [*jobs.command(save_on), rank]
    endings = jobs.run(arguments, jobs.rank_variables(2), timeout=120, check=False)
    (code, output), (other_code, _) = endings[rank], endings[1 - rank]
    assert (code, other_code) == (1, 0)
    assert f"rank {1 - rank} ended without any call. This rank calls save()" in output


def save_alone():
    Trainer(plain.mlp()).save("model")


@pytest.mark.parametrize("layout", ["--nproc_per_node=2", "--trainer_num=2"])
def test_a_rank_that_ends_without_a_trainer_is_missed(tmp_path, layout):
    (tmp_path / "a.py").write_text(
        "import os\nif os.environ.get('PADDLE_TRAINER_ID') == '0':\n"
        f"    from {__name__} import save_alone; save_alone()"
    )
    code, output = launch(layout, "a.py", cwd=tmp_path, env={"FLEETTRAIN_TOKEN": "a"})
    assert code == 1 and "a process of this job has" in output
    assert "This rank calls save(): call it on every rank" in output


def test_a_second_rank_0_is_refused():
    (address,) = jobs.free_addresses(1)
    role = replace(detect_role(), world_size=2, master=address)
    with socket.create_server(master := joining.resolve(address)):
        assert "another job's rank 0" in refusal(lambda: joining.await_ranks(role, master))
