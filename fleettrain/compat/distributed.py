"""Starting Paddle's collectives from a role, whichever launcher gave it."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import paddle
import psutil

from fleettrain.compat.store import open_store
from fleettrain.errors import ConfigError

if TYPE_CHECKING:
    from fleettrain.distributed.role import Role

_BACKENDS = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start in this block do not preempt others when they wake.

    gloo's thread spins while the caller holds its lock. If it has taken the caller's core to do
    so, each collective loses a whole time slice, of some milliseconds.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def own_address(role: "Role", peer: tuple[str, int]) -> str:
    """This host's IPv4 address, as the job's other hosts can reach it."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)  # only looks up the route; nothing is sent
        own = probe.getsockname()[0]
    by_name = str(role.master).split(":")[0].split(".")[0] == socket.gethostname().split(".")[0]
    if own.startswith("127.") and by_name and role.local_size < role.world_size:
        # Debian resolves a host's own name to loopback, so take the default route's address.
        with open("/proc/net/route") as routes:
            default = [row[0] for row in map(str.split, routes) if row[1] == "00000000"]
        return next((address for address, name in _interfaces().items() if name in default), own)
    return own


def _interfaces() -> dict[str, str]:
    return {
        found.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for found in addresses
        if found.family == socket.AF_INET
    }


def start_store(role: "Role", master: tuple[str, int]) -> None:
    """Start the job's store, or connect to it. Told of one rank only, it waits for no other."""
    values = {
        "PADDLE_TRAINER_ID": str(role.rank),
        "PADDLE_TRAINERS_NUM": "1",
        "PADDLE_MASTER": "{}:{}".format(*master),
    }
    with _variables(values), _patient_threads():
        open_store(hosts=role.rank == 0)


def start_collectives(role: "Role", master: tuple[str, int], device: str) -> Any:
    """Join Paddle's default group on `device`, and return the group that runs on the host.

    Paddle reads the job from its own variables alone, and without `PADDLE_DISTRI_BACKEND` it does
    not start on a CPU.
    """
    host, port = master
    own = own_address(role, master)
    kind, _, index = device.partition(":")
    endpoints = role.workers or [f"{own}:{port + rank}" for rank in range(role.world_size)]
    values = {
        "PADDLE_TRAINER_ID": str(role.rank),
        "PADDLE_TRAINERS_NUM": str(role.world_size),
        "PADDLE_MASTER": f"{host}:{port}",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[role.rank],
        "PADDLE_DISTRI_BACKEND": _BACKENDS.get(kind) or os.getenv("PADDLE_DISTRI_BACKEND", "xccl"),
    }
    if index:
        values[f"FLAGS_selected_{kind}s"] = index
    # Left alone, gloo offers the address of the host's name, which is often a loopback address.
    if (interface := _interfaces().get(own)) and "GLOO_SOCKET_IFNAME" not in os.environ:
        values["GLOO_SOCKET_IFNAME"] = interface
    with _variables(values), _patient_threads():
        if not paddle.distributed.is_initialized():
            paddle.distributed.init_parallel_env()
        if paddle.distributed.get_world_size() != role.world_size:
            raise ConfigError(
                f"Paddle's collectives were started for {paddle.distributed.get_world_size()} "
                f"ranks, but {role.source} give {role.world_size}"
            )
        # A process can have only one gloo group: a second one reads the first one's addresses.
        on_gloo = paddle.distributed.get_backend().lower() == "gloo"
        host_group = None if on_gloo else paddle.distributed.new_group(backend="gloo")
    paddle.set_device(device)  # a gloo start moves the process to the CPU
    return host_group
