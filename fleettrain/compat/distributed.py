"""Starting Paddle's collectives in the same way under any launcher."""

import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import paddle

from fleettrain.compat.store import open_store
from fleettrain.compat.tensors import blank
from fleettrain.errors import ConfigError, PeerError

PIECE = 1 << 20  # bytes. gloo's 30 s cover a whole message, which on a slow link must be small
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


def start_store(rank: int, master: tuple[str, int]) -> bool:
    """Start the job's store, or connect to it. False if rank 0 finds the port taken."""
    values = {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": "1",  # told of one rank only, it waits for no other
        "PADDLE_MASTER": "{}:{}".format(*master),
    }
    with socket.socket(socket.AF_UNIX) as claim:
        # Paddle 3 aborts the process if the port is taken. The claim settles a race for it.
        if rank == 0 and not paddle.distributed.is_initialized():
            try:
                claim.bind(f"\0fleettrain-store-{master[1]}")
                with socket.socket() as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(("", master[1]))
            except OSError:
                return False
        with _variables(values), _patient_threads():
            open_store(hosts=rank == 0)
    return True


class HostCollectives:
    """gloo's collectives, in place. Unlike the public ones, they work in any thread and mode."""

    def __init__(self, process_group: Any) -> None:
        self._group = process_group

    def all_reduce(self, tensor: paddle.Tensor) -> None:
        """Add up `tensor` over the ranks."""
        self._run(self._group.all_reduce, tensor, paddle.base.core.ReduceOp.SUM)

    def broadcast(self, tensor: paddle.Tensor, source: int) -> None:
        """Take the values of the rank `source`."""
        self._run(self._group.broadcast, tensor, source)

    def _run(self, collective: Any, *arguments: Any) -> None:
        try:
            collective(*arguments, True)
        except (RuntimeError, OSError) as error:
            raise PeerError(f"another rank has ended, or a link is down: {error}") from error


def pieces_of(tensor: paddle.Tensor, size: int = PIECE) -> list[paddle.Tensor]:
    """Views of a contiguous tensor, which on the CPU have `size` bytes at most."""
    count, step = math.prod(tensor.shape), size // tensor.element_size()
    if count <= step or not tensor.place.is_cpu_place():
        return [tensor]
    flat = blank()
    flat.get_tensor()._share_data_with(tensor.get_tensor())
    flat.get_tensor()._set_dims([count])
    return [flat._slice(start, min(start + step, count)) for start in range(0, count, step)]


def broadcast_in_pieces(tensor: paddle.Tensor, source: int) -> None:
    """`paddle.distributed.broadcast` of a contiguous tensor, for a slow link too."""
    for piece in pieces_of(tensor):
        paddle.distributed.broadcast(piece, source)


def start_collectives(
    rank: int,
    endpoints: Sequence[str],
    master: tuple[str, int],
    device: str,
    interface: str | None,
    one_host: bool,
) -> HostCollectives:
    """Join Paddle's default group on `device`, and return the group that runs on the host.

    Paddle reads the job from its own variables alone, and without `PADDLE_DISTRI_BACKEND` it does
    not start on a CPU. Across hosts, a network `interface` that the user names wins.
    """
    kind, _, index = device.partition(":")
    values = {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(len(endpoints)),
        "PADDLE_MASTER": "{}:{}".format(*master),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_DISTRI_BACKEND": _BACKENDS.get(kind) or os.getenv("PADDLE_DISTRI_BACKEND", "xccl"),
    }
    if kind not in _BACKENDS:
        values["PADDLE_XCCL_BACKEND"] = kind  # Paddle 2.6 does not find the plug-in by itself
    if index:
        values[f"FLAGS_selected_{kind}s"] = index
    # Left alone, gloo offers the address of the host's name, which is often a loopback address.
    if interface and (one_host or "GLOO_SOCKET_IFNAME" not in os.environ):
        values["GLOO_SOCKET_IFNAME"] = interface
    if interface and one_host and kind == "gpu":
        os.environ["NCCL_SOCKET_IFNAME"] = interface  # for good: NCCL starts at its first use
    with _variables(values), _patient_threads():
        if not paddle.distributed.is_initialized():
            paddle.distributed.init_parallel_env()
        if paddle.distributed.get_world_size() != len(endpoints):
            raise ConfigError(
                f"Paddle's collectives were started for {paddle.distributed.get_world_size()} "
                f"ranks, but the launcher's variables give {len(endpoints)}. Leave starting them "
                "to the Trainer."
            )
        # A process can have only one gloo group: a second one reads the first one's addresses.
        on_gloo = paddle.distributed.get_backend().lower() == "gloo"
        dist = paddle.distributed
        host_group = dist.get_group() if on_gloo else dist.new_group(backend="gloo")
    paddle.set_device(device)  # a gloo start moves the process to the CPU
    return HostCollectives(host_group.process_group)
