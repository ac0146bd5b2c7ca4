"""Driving Paddle's launcher, fleetrun, around its traps. Imports nothing of Paddle."""

import http.client
import json
import os
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

_NEEDED = ("PATH", "HOME", "LANG", "LC_", "LD_", "DYLD_", "PYTHON")


@dataclass(frozen=True)
class Master:
    """Where the fleetruns of several hosts wait for each other."""

    address: str  # the first host serves it only if this is its IP address, not its name
    own_ip: str
    node: int
    nodes: int

    def put(self, key: str, value: str) -> None:
        """The first host's fleetrun serves a key-value store over HTTP for as long as it runs."""
        self._request("PUT", key, value.encode())

    def get(self, prefix: str) -> dict[str, str]:
        """The entries by the last part of their keys; none if the store cannot be reached."""
        with suppress(ValueError, AttributeError):
            entries = json.loads(self._request("GET", prefix, None)).items()
            return {key.rpartition("/")[2]: str(value) for key, value in entries}
        return {}

    def arrived(self) -> list[str]:
        """The numbers of the nodes that have reported to the first."""
        return list(self.get("/default/info"))

    def _request(self, method: str, path: str, body: bytes | None) -> bytes:
        connection = http.client.HTTPConnection(self.address, timeout=2)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request(method, path, body)
            return connection.getresponse().read(2**20)
        return b""


def command(processes: int, log_folder: str, master: Master | None) -> list[str]:
    """fleetrun with its options, up to the program. Without `--` it would read that one's flags."""
    options = [f"--nproc_per_node={processes}", f"--log_dir={log_folder}", "--enable_gpu_log=0"]
    if master:
        options += [f"--master={master.address}", f"--host={master.own_ip}"]
        options += [f"--nnodes={master.nodes}", f"--rank={master.node}"]
    return [sys.executable, "-m", "paddle.distributed.launch", *options, "--"]


def environment(processes: int) -> dict[str, str]:
    """Only what fleetrun needs, as it copies its environment to log files and obeys much of it."""
    env = {name: value for name, value in os.environ.items() if name.startswith(_NEEDED)}
    # It fails with more processes than devices, so it is shown one that is no card for each.
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(["-1"] * processes), "CUSTOM_DEVICE_ROOT": ""}


def protect_logs() -> None:
    """Under fleetrun, make private the files to which it has copied the environment."""
    if not (folder := os.environ.get("PADDLE_LOG_DIR")):
        return
    for pattern in ("envlog.*", "backup_env.*.json", "*.??????.log"):  # the last is job.pod.log
        for path in Path(folder).glob(pattern):
            with suppress(OSError):  # another user's
                path.chmod(0o600)
