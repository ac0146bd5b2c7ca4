"""Which processes run on which host, and the variables that tell each its role."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleettrain.distributed.network import reserved_port
from fleettrain.distributed.variables import canonical_host, host_of, port_of
from fleettrain.errors import ConfigError
from fleettrain.launch.job import Job

# Left over from an outer launcher, these would contradict the role that is given here.
_STALE = [
    "TRAINING_ROLE",
    "PADDLE_TRAINING_ROLE",
    "PADDLE_PSERVERS_IP_PORT_LIST",
    "PADDLE_PSERVER_IPS",
    "PADDLE_TRAINER_ID",
    "PADDLE_MASTER",
    "FLAGS_selected_gpus",
]


@dataclass(frozen=True)
class Task:
    """One process of the job, and the number of its host."""

    kind: str
    rank: int
    node: int

    def __str__(self) -> str:
        return f"{self.kind} {self.rank}"


def _gpu_count(env: Mapping[str, str]) -> int:
    # In a process of its own, so that the launcher holds neither Paddle nor a CUDA context.
    code = "import paddle; print(paddle.device.cuda.device_count())"
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    if result.returncode:
        raise ConfigError(
            "Paddle cannot be imported. Install a wheel that fits this host. It said:\n"
            + result.stderr
        )
    return int(result.stdout.split()[-1])


def select_gpus(job: Job) -> list[str]:
    """The job's cards as Paddle numbers them: by their place among the visible ones."""
    if not job.gpus and (job.nproc_per_node or job.trainer_num):
        return []
    env = shared_environment(job)
    numbers = [str(number) for number in range(_gpu_count(env))]
    labels = [label.strip() for label in env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    labels = labels[: len(numbers)] if labels[0].isdigit() else numbers
    for gpu in job.gpus:
        if gpu not in labels:
            found = f"only {','.join(labels)}" if labels else "none; on a CPU, use nproc_per_node"
            raise ConfigError(
                f"gpus names card {gpu}, but Paddle sees {found}. "
                "`fleettrain doctor` lists the devices"
            )
    return [str(labels.index(gpu)) for gpu in job.gpus] or numbers


def make_tasks(job: Job, gpus: Sequence[str]) -> list[Task]:
    """Every process of the job, workers first."""
    nodes = len(job.endpoints) or 1
    per_node = job.nproc_per_node or len(gpus) or 1
    workers = job.trainer_num or nodes * per_node
    if not job.server_num:
        return [Task("worker", rank, rank // per_node) for rank in range(workers)]
    # Round robin: with as many hosts as processes, each has a host of its own.
    return [Task("worker", rank, rank % nodes) for rank in range(workers)] + [
        Task("server", rank, (workers + rank) % nodes) for rank in range(job.server_num)
    ]


def assign_addresses(tasks: Sequence[Task], endpoints: Sequence[str]) -> list[str]:
    """Where the workers meet, then the address of each task."""
    if not endpoints:
        return [f"127.0.0.1:{reserved_port(use)}" for use in ["meeting", *tasks]]
    ports = [port_of(endpoint) for endpoint in endpoints]  # the launchers' own
    addresses = []
    for node in [0, *(task.node for task in tasks)]:
        ports[node] += 1
        addresses.append(f"{host_of(endpoints[node])}:{ports[node]}")
    used = [(canonical_host(address), port_of(address)) for address in [*endpoints, *addresses]]
    if len(set(used)) < len(used) or max(ports) > 65535:
        raise ConfigError(
            "endpoints: each needs the ports above its own, one for each process and one more. "
            "List each host once, or leave room between the ports."
        )
    return addresses


def role_variables(
    tasks: Sequence[Task], addresses: Sequence[str], node: int, gpus: Sequence[str]
) -> dict[Task, dict[str, str]]:
    """fleetrun's variables for each process on one host."""
    address = dict(zip(tasks, addresses[1:], strict=True))
    workers = [address[task] for task in tasks if task.kind == "worker"]
    servers = [address[task] for task in tasks if task.kind == "server"]
    local = [task for task in tasks if task.node == node]
    variables = {}
    for index, task in enumerate(local):
        own = variables[task] = {
            "PADDLE_TRAINERS_NUM": str(len(workers)),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(workers),
            "PADDLE_LOCAL_SIZE": str(len(local)),
        }
        if task.kind == "worker":
            own["PADDLE_TRAINER_ID"] = str(task.rank)
            own["PADDLE_LOCAL_RANK"] = str(index)
            own["PADDLE_CURRENT_ENDPOINT"] = address[task]
            if gpus:
                own["FLAGS_selected_gpus"] = gpus[index % len(gpus)]
        if servers:
            own["TRAINING_ROLE"] = "TRAINER" if task.kind == "worker" else "PSERVER"
            own["PADDLE_PSERVERS_IP_PORT_LIST"] = ",".join(servers)
            own["POD_IP"], own["PADDLE_PORT"] = address[task].split(":")
        else:
            own["PADDLE_MASTER"] = addresses[0]
    return variables


def shared_environment(job: Job) -> dict[str, str]:
    """The variables that every process gets: the launcher's own, and the job file's."""
    env = {name: value for name, value in os.environ.items() if name not in _STALE}
    env |= {name: os.fsdecode(value.encode()) for name, value in job.env.items()}  # in any locale
    return env
