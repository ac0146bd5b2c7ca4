"""Pods that are taken away, and scripts that fail. No job here has a restart to spare."""

import pytest

from tests.kubernetes.job import USER, Job
from tests.launch.commands import ALL_STEPS, AWKWARD, TRAIN, assert_trained, result

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

# Until the file `fail` appears, each attempt only waits. No Paddle, so that it starts quickly.
WAITS = """
import os, time
from pathlib import Path
rank = os.environ["PADDLE_TRAINER_ID"]
with open(f"attempts{rank}", "a") as file:
    file.write(os.environ["FLEETTRAIN_RESTARTS"])
while not (rank == "1" and Path("fail").exists()):
    time.sleep(0.1)
raise ValueError("the cause")
"""


def test_training_outlives_an_evicted_worker_whose_replacement_is_late(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    options = {"nproc_per_node": 1, "join_timeout": 1}
    job.start(TRAIN, "--trouble=crawl", "--every_steps=999", *AWKWARD, nodes=2, options=options)
    job.until((tmp_path / "troubled").exists)
    cluster.kubectl("cordon", "node")
    try:
        job.evict(0)
        job.until(lambda: job.pods("Pending"))
        waited = job.logs().count("waiting for")
        job.until(lambda: job.logs().count("waiting for") >= waited + 3)  # one for each timeout
    finally:
        cluster.kubectl("uncordon", "node")
    job.completes()
    for rank in (0, 1):
        assert_trained(tmp_path, 2, rank)
        assert result(tmp_path, rank)["arguments"][2:] == AWKWARD
    assert result(tmp_path)["steps"] <= ALL_STEPS - 10  # it saved when it was evicted


def test_tables_outlive_an_evicted_server_in_restricted_read_only_pods(cluster, tmp_path):
    job = Job(cluster, tmp_path, "restricted")
    container = {"name": "train", "securityContext": {"readOnlyRootFilesystem": True}}
    pod = {"spec": {"securityContext": {"runAsUser": USER}, "containers": [container]}}
    arguments = ["--sparse", "--trouble=crawl", "--every_steps=999"]
    job.start(TRAIN, *arguments, options={"trainer_num": 1}, pod=pod)
    job.until((tmp_path / "troubled").exists)
    job.evict(1)
    job.completes()
    assert_trained(tmp_path, 1)
    assert result(tmp_path)["steps"] <= ALL_STEPS - 10


def test_only_the_script_uses_up_restarts_and_its_traceback_is_kept(cluster, tmp_path):
    job, attempts = Job(cluster, tmp_path), [tmp_path / f"attempts{rank}" for rank in (0, 1)]

    def attempts_are(text):
        return all(file.exists() and file.read_text() == text for file in attempts)

    job.start(job.script(WAITS), nodes=2, options={"nproc_per_node": 1, "max_restarts": 1})
    job.until(lambda: attempts_are("0"))
    job.kubectl("delete", "pod", job.pods("Running")[0])
    job.until(lambda: attempts_are("00"))
    job.kill(1)  # the other pod takes a minute to miss it
    job.until(lambda: attempts_are("000"))
    (tmp_path / "fail").touch()
    job.until(lambda: job.outcome() == "Failed")
    assert attempts[1].read_text() == "0001"
    # The killed pod has a log too, and their random names decide which comes first.
    pods = job.get("pods", "--selector=batch.kubernetes.io/job-completion-index=1")
    last = max((pod["metadata"] for pod in pods), key=lambda pod: pod["creationTimestamp"])
    assert job.kubectl("logs", last["name"]).rstrip().endswith("ValueError: the cause")

    code, output = job.launch("script.py")
    assert code == 1 and "delete job job`" in output
    assert job.outcome() == "Failed"
