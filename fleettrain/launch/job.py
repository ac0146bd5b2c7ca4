"""What to launch: the command line and the job file, merged and checked."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fleettrain.distributed.variables import is_address, is_loopback
from fleettrain.errors import ConfigError
from fleettrain.launch.settings import Settings
from fleettrain.utils.redact import redact, redact_arguments

OPTIONS = {
    "gpus": "the GPUs to use on each host, such as 0,1 (default: all)",
    "nproc_per_node": "workers on each host (default: one for each GPU, or one)",
    "endpoints": "host:port of each host; run the same command on all of them",
    "node_rank": "this host's place in --endpoints (default: found by its address)",
    "server_num": "parameter servers in the whole job",
    "trainer_num": "workers in the whole job, with parameter servers",
    "max_restarts": "how often to start again after a failure (default: 0)",
    "grace_period": "seconds that the workers get to save when told to stop (default: 120)",
    "join_timeout": "seconds to wait for the other hosts (default: 600)",
}
SCHEDULERS = ("slurm", "kubernetes")


@dataclass(frozen=True)
class Job:
    """A script, and the options of `fleettrain launch` for it."""

    command: tuple[str, ...]  # the script and its arguments
    gpus: tuple[str, ...] = ()
    nproc_per_node: int = 0  # 0 leaves it to the number of GPUs
    endpoints: tuple[str, ...] = ()
    node_rank: int | None = None
    server_num: int = 0
    trainer_num: int = 0
    max_restarts: int = 0
    grace_period: int = 120
    join_timeout: int = 600
    env: dict[str, str] = field(default_factory=dict)
    scheduler: str | None = None
    scheduler_settings: Any = None

    @property
    def name(self) -> str:
        """The script's name, in a form that every scheduler takes."""
        words = re.findall("[a-z][a-z0-9]*", Path(self.command[0]).stem.lower()[:40])
        return "-".join(words) or "fleettrain"

    def node_arguments(self, gpus_per_node: int) -> list[str]:
        """The options and script for the launcher that a scheduler starts on each node."""
        counts = {
            "nproc_per_node": 0 if self.trainer_num else self.nproc_per_node or gpus_per_node,
            "server_num": self.server_num,
            "trainer_num": self.trainer_num,
            "max_restarts": self.max_restarts,
            "grace_period": self.grace_period,
            "join_timeout": self.join_timeout,
        }
        return [f"--{name}={n}" for name, n in counts.items() if n] + ["--", *self.command]

    def redacted(self) -> "Job":
        """This job with a placeholder for each secret, for showing."""
        return replace(
            self,
            command=tuple(redact_arguments(self.command)),
            env=_redacted(self.env),
            scheduler_settings=_redacted(self.scheduler_settings),
        )

    def check_nodes(self, nodes: int) -> None:
        """Refuse more hosts than there are processes."""
        if self.trainer_num and nodes > self.trainer_num + self.server_num:
            raise ConfigError(
                f"{nodes} hosts are too many for server_num {self.server_num} and trainer_num "
                f"{self.trainer_num}, which count the whole job. "
                "Use fewer hosts, or more processes"
            )


def _redacted(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):  # in a pod, `key` names a label or a file
        names = {"key": "", "value": str(value.get("name", ""))}  # and `name` is a variable's
        return {k: _redacted(v, names.get(k, str(k))) for k, v in value.items()}
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return redact_arguments(value)
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value, name) if isinstance(value, str) else value


def make_job(values: dict[str, Any], command: list[str], where: str) -> Job:
    """The job of these options and this script. `where` names their source in errors."""
    settings = Settings(values, [*OPTIONS, "env", *SCHEDULERS], where)
    schedulers = [name for name in SCHEDULERS if name in values]
    if len(schedulers) > 1:
        raise ConfigError(f"{where}: keep either the slurm section or the kubernetes section")
    if schedulers and ("endpoints" in settings or "node_rank" in settings):
        raise ConfigError(f"{where}: {schedulers[0]} chooses the hosts, so give it `nodes` instead")
    if "trainer_num" in settings and "nproc_per_node" in settings:
        raise ConfigError(f"{where}: give either trainer_num or nproc_per_node")
    endpoints, gpus = _endpoints(settings), _gpus(settings)
    if "node_rank" in settings and not endpoints:
        raise ConfigError(f"{where}: node_rank needs endpoints. Give those too, or leave it out")
    node_rank = settings.number("node_rank", least=0, most=len(endpoints) - 1)
    job = Job(
        command=tuple(command),
        gpus=gpus,
        nproc_per_node=settings.number("nproc_per_node", most=1024),
        endpoints=endpoints,
        node_rank=node_rank if "node_rank" in settings else None,
        server_num=settings.number("server_num", int("trainer_num" in settings), most=1024),
        trainer_num=settings.number("trainer_num", most=1024),
        max_restarts=settings.number("max_restarts", least=0),
        grace_period=settings.number("grace_period", Job.grace_period, most=65_535),
        join_timeout=settings.number("join_timeout", Job.join_timeout, most=1_000_000),
        env=_env(settings),
        scheduler=next(iter(schedulers), None),
        scheduler_settings=values[schedulers[0]] if schedulers else None,
    )
    if gpus and job.nproc_per_node not in (0, len(gpus)):
        raise settings.error("nproc_per_node", f"{len(gpus)}, one for each of the gpus")
    job.check_nodes(len(endpoints))
    return job


def _gpus(settings: Settings) -> tuple[str, ...]:
    if type(number := settings.values.get("gpus")) is int:
        raise ConfigError(
            f"{settings.where}: `gpus: {number}` could be a card or a count. Write "
            f"`gpus: [{number}]` for that card, or `nproc_per_node: {number}` for that many."
        )
    gpus = settings.split("gpus")
    if len(set(gpus)) < len(gpus) or not all(re.fullmatch("[0-9]{1,3}", gpu) for gpu in gpus):
        raise settings.error("gpus", "different card numbers, such as 0,1")
    return gpus


def _endpoints(settings: Settings) -> tuple[str, ...]:
    endpoints = settings.split("endpoints")
    # Paddle splits addresses at the colon, so IPv6 literals cannot work.
    if not all(is_address(endpoint) and endpoint[0] != "[" for endpoint in endpoints):
        raise settings.error("endpoints", "host:port,host:port with names or IPv4 addresses")
    if len({is_loopback(endpoint) for endpoint in endpoints}) > 1:
        raise settings.error("endpoints", "addresses that the other hosts can reach")
    return endpoints


def _env(settings: Settings) -> dict[str, str]:
    env = settings.mapping("env")
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ConfigError(
                f"{settings.where}: env: {name!r} is not the name of a variable. "
                "Use letters, digits and _"
            )
    return env
