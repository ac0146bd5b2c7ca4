"""A real Kubernetes with one node, which only the commands that are run through here can reach."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.kubernetes import image, isolation, node
from tests.launch.commands import until


class Cluster:
    def __init__(self, folder, pid):
        self.folder, self.pid = folder, pid

    def run(self, *command, text=None):
        """Run a command in the cluster's network. Returns its exit code and its output."""
        done = subprocess.run(
            ["nsenter", f"--target={self.pid}", "--net", *map(str, command)],
            env=_variables(self.folder),
            input=text or "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        return done.returncode, done.stdout

    def kubectl(self, *arguments, body=None):
        code, output = self.run("kubectl", *arguments, text=json.dumps(body))
        assert code == 0, output
        return output

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))["items"]


def _variables(folder):
    # Nothing of the user's own: neither their cluster nor a proxy.
    return {
        "PATH": f"{node.PATH}:{os.environ['PATH']}:/usr/sbin",
        "HOME": str(folder),
        "KUBECONFIG": str(folder / "kubeconfig"),
        "PYTHONPATH": str(image.ROOT),
    }


@contextmanager
def started(folder):
    """The cluster. Its programs write their logs to `folder`."""
    assert (node.PROGRAMS / "installed").exists(), "run these tests with `make test-kubernetes`"
    before = isolation.machine_state()
    enter = 'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs" || exit; shift; done; shift; '
    command = [*isolation.UNSHARE.split(), sys.executable, "-m", node.__name__, folder]
    with (
        isolation.own_cgroups() as cgroups,
        subprocess.Popen(
            ["sh", "-c", enter + 'exec "$@"', "sh", *cgroups, "--", *command],
            env=_variables(folder),
            stdin=subprocess.PIPE,
        ) as holder,
    ):
        try:
            until(lambda: (folder / "started").exists() or holder.poll() is not None, 300)
            assert holder.poll() is None, f"the cluster did not start; see the logs in {folder}"
            cluster = Cluster(folder, psutil.Process(holder.pid).children()[0].pid)
            until(lambda: " Ready " in cluster.kubectl("get", "nodes"), pause=1)
            # The controller that would do this also evicts the pods of a node that is slow.
            cluster.kubectl("patch", "node", "node", "--patch", '{"spec": {"taints": null}}')
            yield cluster
        finally:
            holder.kill()
    assert isolation.machine_state() == before
