"""What `fleettrain launch` makes, says and leaves behind."""

import json
import re
import shlex

import pytest

from tests.kubernetes.job import Job
from tests.launch.commands import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

SAVES = """
import signal, sys, time
from pathlib import Path
if Path("started").exists():
    sys.exit(not Path("saved").exists())
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(5), Path("saved").touch(), sys.exit(143)))
Path("started").touch()
time.sleep(600)
"""


def nothing_is_left(job):
    return until(lambda: not job.get("jobs,secrets,services,pods"), pause=1)


def test_a_name_can_be_used_again_and_nothing_is_left(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    # Without an owner, as when a dry run's manifests were created by hand.
    job.create("Secret", "job", {"app.kubernetes.io/name": "fleettrain"})
    job.start(job.script(SAVES))
    job.until((tmp_path / "started").exists)
    job.kubectl("delete", "job", "job")
    job.start("script.py")
    job.completes()  # so it started only after the old pod had saved
    job.kubectl("delete", "job", "job")
    assert nothing_is_left(job)

    job.create("Secret", "job")
    code, output = job.launch("script.py")
    assert code == 1 and "a Secret has that name" in output
    assert [each["kind"] for each in job.get("jobs,secrets,services")] == ["Secret"]


def test_a_job_whose_pods_cannot_start_is_refused(cluster, tmp_path):
    job = Job(cluster, tmp_path, "restricted")
    for section, message in [
        ({}, "runAsUser"),  # the image runs as root
        ({"volumes": [{"mount": "/a", "hostPath": {"path": str(tmp_path)}}]}, "hostPath"),
        ({"python": "python9", "pod": {"spec": {"securityContext": {"runAsUser": 1}}}}, "python9"),
        ({"service_account": "absent"}, '"absent" not found'),
        ({"pod": {"spec": {"schedulerNam": "a"}}}, "schedulerNam"),
    ]:
        code, output = job.launch("script.py", **section)
        assert code == 1 and message in output.rpartition("was not started")[2], output
        assert nothing_is_left(job)


def test_six_amended_pods_run_and_the_printed_command_follows_them(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    devices = {"status": {"capacity": {"rdma/hca": "6"}, "allocatable": {"rdma/hca": "6"}}}
    cluster.kubectl("patch", "node", "node", "--subresource=status", "-p", json.dumps(devices))
    container = {"name": "train", "resources": {"limits": {"rdma/hca": 1}}}
    spec = {"schedulerName": "default-scheduler", "containers": [container]}
    script = job.script("for line in range(20): print('line', line)")
    pod = {"metadata": {"labels": {"team": "search"}}, "spec": spec}
    output = job.start(script, nodes=6, memory="500Mi", pod=pod)
    job.completes()
    pods = job.get("pods", "--selector=team=search")
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods]
    assert limits == [{"memory": "500Mi", "rdma/hca": "1"}] * 6
    code, logs = cluster.run(*shlex.split(re.search("follow it with `(.*)`", output)[1]))
    assert code == 0 and logs.count("] line 0\n") == 6, logs


def test_a_job_that_has_to_wait_is_kept(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    assert "waits for nodes" in job.start("script.py", gpus_per_node=8)
    job.kubectl("create", "quota", "none", "--hard=pods=0")
    until(lambda: job.get("quota")[0].get("status"), pause=0.5)
    assert "until the quota has room" in job.start("script.py", name="second")
    assert len(job.get("jobs")) == 2
