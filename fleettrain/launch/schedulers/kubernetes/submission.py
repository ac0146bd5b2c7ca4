"""Creating a job with kubectl, and seeing that its pods can start."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

from fleettrain.errors import ConfigError
from fleettrain.launch.job import Job
from fleettrain.launch.schedulers.kubernetes.manifests import NAME_LABEL, dump, manifests
from fleettrain.utils.log import say

_START_SECONDS = 60
_CANNOT_START = ("InvalidImageName", "ErrImageNeverPull", "ImagePullBackOff", "StartError")
_NO_ROOT = "Name a user in the kubernetes section: `pod: {spec: {securityContext: {runAsUser: N}}}`"


class Refused(Exception):
    """The cluster will not run the job."""


class _Cluster:
    """One job's objects."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.name = metadata["name"]
        namespace = metadata.get("namespace")
        self.command = ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]

    def run(self, *arguments: str, objects: Iterable[Any] = (), quiet: bool = False) -> str:
        try:
            done = subprocess.run(
                [*self.command, *arguments], input=dump(objects).encode(), capture_output=True
            )
        except FileNotFoundError:
            raise ConfigError(
                "kubectl is not installed here. --dry-run prints the job instead."
            ) from None
        remarks = done.stderr.decode(errors="replace").strip()
        if done.returncode:
            raise Refused(f"kubectl {arguments[0]} failed: {remarks}")
        if remarks and not quiet:
            say(remarks)
        return done.stdout.decode()

    def get(self, *arguments: str) -> list[Any]:
        found = json.loads(self.run("get", *arguments, "--ignore-not-found", "-o=json") or "{}")
        return found.get("items", [found] if found else [])

    def advice(self, words: str) -> str:
        return f"`{' '.join(self.command)} {words}`"


def submit(job: Job) -> int:
    """Create the job, and return an exit code. A job that cannot start leaves nothing behind."""
    objects = manifests(job)
    cluster = _Cluster(objects[-1]["metadata"])
    try:
        _make_room(cluster)
        if _is_restricted(cluster, objects[-1]["spec"]["template"]):
            objects = manifests(job, restricted=True)
        _create(cluster, objects)
    except Refused as error:
        say(f"the job {cluster.name} was not started: {error}")
        return 1
    except KeyboardInterrupt:
        say(f"interrupted. {cluster.advice(f'get job {cluster.name}')} shows whether it exists")
        return 130
    streams = max(1000, 2 * objects[-1]["spec"]["completions"])
    logs = f"logs -f --prefix --tail=-1 --ignore-errors --max-log-requests={streams}"
    sys.stdout.write(f"job.batch/{cluster.name} created\n")
    say(f"follow it with {cluster.advice(f'{logs} -l job-name={cluster.name}')}")
    return 0


def _make_room(cluster: _Cluster) -> None:
    """Remove what an earlier job of this name has left, and wait until its pods have saved."""
    name = cluster.name
    found = cluster.get("secret,service,job", name)
    for each in reversed(found):
        if each["metadata"].get("labels", {}).get(NAME_LABEL) != "fleettrain":
            raise Refused(f"a {each['kind']} has that name. Give the job another `name`.")
        if each["kind"] == "Job":
            raise Refused(
                "a Job has that name. Give this one another `name`, or end the old one and remove "
                f"its logs with {cluster.advice(f'delete job {name}')}."
            )
    if found:
        cluster.run("delete", "secret,service", name, "--ignore-not-found")
    told = False
    while ending := [
        pod["metadata"]
        for pod in cluster.get("pods", f"--selector=job-name={name}")
        if pod["status"]["phase"] not in ("Succeeded", "Failed")
    ]:
        if not told:
            say(
                f"waiting for {ending[0]['name']}, a pod of the last job of this name, to end. "
                f"{cluster.advice(f'delete pods -l job-name={name}')} ends those that were kept."
            )
            told = True
        time.sleep(1)


def _is_restricted(cluster: _Cluster, template: dict[str, Any]) -> bool:
    """Whether the namespace enforces `restricted`. Few users may read its labels, so try a pod."""
    pod = template | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] = template["metadata"] | {"generateName": f"{cluster.name}-"}
    try:
        cluster.run("create", "--dry-run=server", "-f", "-", objects=[pod], quiet=True)
    except Refused as error:  # the Job reports anything else
        return 'violates PodSecurity "restricted' in str(error)
    return False


def _create(cluster: _Cluster, objects: list[Any]) -> None:
    *owned, job = objects
    # The Job comes first, as the others name it: Kubernetes then deletes them with it.
    uid = cluster.run("create", "-f", "-", "-o=jsonpath={.metadata.uid}", objects=[job])
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": cluster.name, "uid": uid}
    for each in owned:
        each["metadata"] = each["metadata"] | {"ownerReferences": [owner]}
    watching = False
    try:
        cluster.run("create", "-f", "-", objects=owned)
        watching, deadline = True, time.monotonic() + _START_SECONDS
        while not (news := _news(cluster, uid)) and time.monotonic() < deadline:
            time.sleep(1)
        say(news or f"no pod runs yet. {cluster.advice('describe pods')} shows what they wait for")
    except (Refused, KeyboardInterrupt) as error:
        if isinstance(error, Refused) or not watching:
            cluster.run("delete", "job", cluster.name, "--ignore-not-found")
        raise


def _news(cluster: _Cluster, uid: str) -> str:
    """How the new job stands, or nothing if it is too early to say. Raises if it cannot start."""
    try:
        pods = cluster.get("pods", f"--selector=job-name={cluster.name}")
        pods = [pod for pod in pods if uid in str(pod["metadata"].get("ownerReferences"))]
        if not pods:
            events = cluster.get("events", f"--field-selector=involvedObject.uid={uid}")
    except Refused as error:  # not being allowed to look is no reason to end the job
        return f"cannot tell whether its pods start: {error}"
    if pods:
        return next(filter(None, (_news_of_pod(pod, cluster.name) for pod in pods)), "")
    for event in events:
        if event["reason"] == "Suspended":
            return "the job waits in a queue"
        if event["reason"] == "FailedCreate" and "exceeded quota" in event["message"]:
            return f"the job waits until the quota has room: {event['message']}"
        if event["reason"] == "FailedCreate":
            raise Refused(f"{event['message']}. Change the kubernetes section, or its `pod`.")
    return ""


def _news_of_pod(pod: dict[str, Any], secret: str) -> str:
    status = pod["status"]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        state = container["state"].get("waiting") or container["state"].get("terminated", {})
        reason, message = state.get("reason"), state.get("message", "")
        # The kubelet may have looked for the job's own Secret a moment too soon.
        wrong = reason == "CreateContainerConfigError" and not re.search(
            f'secret "{secret}" not found|failed to sync', message
        )
        if wrong or reason in _CANNOT_START:
            advice = _NO_ROOT if "runAsNonRoot" in message else "Change the kubernetes section"
            raise Refused(f"{message or reason}. {advice}.")
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"the job waits for nodes: {condition.get('message', '')}"
    return "" if status["phase"] == "Pending" else "the job has started"
