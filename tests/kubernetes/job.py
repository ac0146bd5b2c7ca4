"""A job on the test's cluster, launched and watched as a user would."""

import json
import os
import sys
from contextlib import suppress

import psutil

from tests.kubernetes.image import IMAGE
from tests.launch.commands import LAUNCH, until

USER = 1000


class Job:
    """A job in a new namespace. Its pods work in `folder`, which they share through a claim."""

    def __init__(self, cluster, folder, standard="privileged"):
        self.cluster, self.folder = cluster, folder
        self.namespace = folder.name.replace("_", "-")
        if standard == "restricted":
            os.chown(folder, USER, USER)
        size = {"storage": "1Gi"}
        volume = {"accessModes": ["ReadWriteMany"], "capacity": size}
        volume["hostPath"] = {"path": str(folder)}
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": size}}
        labels = {"pod-security.kubernetes.io/enforce": standard}
        self.create("Namespace", self.namespace, labels)
        self.create("PersistentVolume", self.namespace, spec=volume)
        self.create("PersistentVolumeClaim", "work", spec=claim | {"volumeName": self.namespace})
        until(lambda: self.get("serviceaccounts"), pause=0.5)
        until(lambda: "Bound" in self.kubectl("get", "persistentvolumeclaims"), pause=0.5)

    def kubectl(self, *arguments, body=None):
        return self.cluster.kubectl(f"--namespace={self.namespace}", *arguments, body=body)

    def get(self, *arguments):
        return self.cluster.get(f"--namespace={self.namespace}", *arguments)

    def create(self, kind, name, labels=None, **fields):
        metadata = {"name": name, "labels": labels}
        body = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
        self.kubectl("create", "-f", "-", body=body)

    def launch(self, *command, options=None, flags=(), **section):
        """Returns the exit code and the output."""
        volumes = [{"mount": "/job", "persistentVolumeClaim": {"claimName": "work"}}]
        usual = {"name": "job", "namespace": self.namespace, "image": IMAGE, "volumes": volumes}
        settings = (options or {"nproc_per_node": 1}) | {"env": {"FLEETTRAIN_THREADS": 1}}
        usual["workdir"] = "/job"
        (file := self.folder / "job.yml").write_text(
            json.dumps(settings | {"kubernetes": usual | section})
        )
        return self.cluster.run(sys.executable, *LAUNCH, f"--conf={file}", *flags, *command)

    def start(self, *command, **settings):
        code, output = self.launch(*command, **settings)
        assert code == 0, output
        return output

    def script(self, text):
        (self.folder / "script.py").write_text(text)
        return "script.py"

    def pods(self, *phases):
        found = self.get("pods")
        return sorted(pod["metadata"]["name"] for pod in found if pod["status"]["phase"] in phases)

    def logs(self):
        return self.cluster.run(
            *("kubectl", f"--namespace={self.namespace}", "logs", "--selector=job-name=job"),
            *("--prefix", "--tail=-1", "--ignore-errors"),
        )[1]

    def outcome(self):
        """`Complete`, `Failed`, or nothing yet."""
        conditions = self.get("jobs")[0]["status"].get("conditions", [])
        return next((c["type"] for c in conditions if c["type"] in ("Complete", "Failed")), "")

    def until(self, condition):
        """Wait for something that must happen before the job ends, or as it does."""
        try:
            until(lambda: condition() or self.outcome(), timeout=400, pause=2)
            assert condition()
        except AssertionError:
            raise AssertionError(f"{self.kubectl('get', 'jobs,pods')}\n{self.logs()}") from None

    def completes(self):
        self.until(lambda: self.outcome() == "Complete")

    def evict(self, index):
        """As `kubectl drain` does."""
        (name,) = (pod for pod in self.pods("Running") if pod.startswith(f"job-{index}-"))
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.cluster.kubectl("create", f"--raw={path}", "-f", "-", body=body)

    def kill(self, index):
        """End a pod without warning, as the kernel does for lack of memory."""
        for process in psutil.Process(self.cluster.pid).children(recursive=True):
            with suppress(psutil.Error):
                if f"--node_rank={index}" in process.cmdline():
                    process.kill()
