"""This process's place in the job."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Role:
    """What the launcher's variables say about this process. The default is a job of one."""

    kind: Literal["worker", "server"] = "worker"
    rank: int = 0  # among the processes of this kind
    world_size: int = 1  # the number of workers, on a server too
    local_rank: int = 0  # among the workers of this host
    local_size: int = 1  # the job's processes on this host, servers included
    master: str | None = None  # host:port where the workers meet, if the launcher names one
    workers: tuple[str, ...] = ()  # host:port of each worker, if the launcher names them
    servers: tuple[str, ...] = ()  # host:port of each parameter server
    source: str = "no launcher"  # which variables said so, for messages
    cores: int | None = None  # this process's own cores, if a scheduler hands them out by task
