"""Reading the role from the environment."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from fleettrain.distributed.role import Role
from fleettrain.distributed.slurm import slurm_role
from fleettrain.distributed.variables import (
    Variables,
    canonical_host,
    host_of,
    is_loopback,
    port_of,
)
from fleettrain.errors import ConfigError

_RANK = "PADDLE_TRAINER_ID"
_SIZE = "PADDLE_TRAINERS_NUM"
_WORKERS = "PADDLE_TRAINER_ENDPOINTS"
_CURRENT = "PADDLE_CURRENT_ENDPOINT"
_SERVERS = "PADDLE_PSERVERS_IP_PORT_LIST"
_FLUID_SERVERS = "PADDLE_PSERVER_IPS"
_FLUID_PORT = "PADDLE_PSERVER_PORT"


def detect_role(env: Mapping[str, str] = os.environ) -> Role:
    """This process's place in the job. Paddle's variables outrank those of a scheduler."""
    variables = Variables(env)
    return (
        _parameter_server_role(variables)
        or _collective_role(variables)
        or _scheduled_role(variables)
        or Role()
    )


def _world_size(env: Variables, size_name: str, workers: tuple[str, ...]) -> int:
    size = env.number(size_name, len(workers) or None, least=1)
    if workers and len(workers) != size:
        raise env.error(f"{size} workers need {size} addresses", size_name, _WORKERS)
    return size


def _placed(role: Role, env: Variables, local_rank_name: str, local_size_name: str) -> Role:
    """Fill in the place on this host: as the launcher states it, or else from the addresses."""
    own = role.servers if role.kind == "server" else role.workers
    if own:
        here = canonical_host(own[role.rank])
        rank = sum(canonical_host(a) == here for a in role.workers[: role.rank])
        size = sum(canonical_host(a) == here for a in role.workers + role.servers)
    else:
        rank, size = 0, 1
    if not role.workers and is_loopback(role.master or role.servers[0]):
        rank, size = role.rank, role.world_size + len(role.servers)
    rank = env.number(local_rank_name, rank) if role.kind == "worker" else 0
    size = env.number(local_size_name, max(size, rank + 1), least=1)
    if rank >= size:
        raise env.error("the local rank is too high", local_rank_name, local_size_name)
    return replace(role, local_rank=rank, local_size=size)


def _collective_role(env: Variables) -> Role | None:
    """From fleetrun, `paddle.distributed.spawn`, or the same variables set by hand."""
    if _SIZE not in env and _WORKERS not in env:
        if env.number(_RANK, 0):
            raise env.error("the number of ranks is missing", _RANK, _SIZE, _WORKERS)
        return None
    workers = env.addresses(_WORKERS)
    size = _world_size(env, _SIZE, workers)
    rank = env.rank(_RANK, size, _SIZE)
    if size == 1:
        return Role(source="Paddle's variables")
    if workers and _CURRENT in env and env.text(_CURRENT) != workers[rank]:
        raise env.error(f"rank {rank} is at {workers[rank]}", _RANK, _CURRENT, _WORKERS)
    master = next(iter(env.addresses("PADDLE_MASTER") + workers), None)

    # Paddle's variables may only repeat what a scheduler said, which knows the hosts better.
    with suppress(ConfigError):
        task = None if "PADDLE_LOCAL_SIZE" in env else _scheduled_role(env)
        if task and task.master:
            stated = rank, size, port_of(master or task.master)
            if stated == (task.rank, task.world_size, port_of(task.master)):
                return task
    if master is None:
        raise env.error("the ranks have nowhere to meet", _SIZE, _WORKERS, "PADDLE_MASTER")
    role = Role("worker", rank, size, master=master, workers=workers, source="Paddle's variables")
    return _placed(role, env, "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE")


def _server_addresses(env: Variables) -> tuple[str, ...]:
    if _SERVERS in env:
        return env.addresses(_SERVERS)
    port = env.number(_FLUID_PORT, 6174)
    hosts = env.items(_FLUID_SERVERS)
    if len(set(hosts)) < len(hosts):
        raise env.error("servers that share a port need a host each", _FLUID_SERVERS)
    return tuple(env.address(f"{host}:{port}", _FLUID_SERVERS, _FLUID_PORT) for host in hosts)


def _server_rank(env: Variables, servers: tuple[str, ...]) -> int:
    """No variable holds a server's rank, so it looks its own address up in the list."""
    if _SERVERS in env:
        names = "POD_IP", "PADDLE_PORT", _SERVERS
    else:
        names = "PADDLE_CURRENT_IP", _FLUID_PORT, _FLUID_SERVERS
    host, port = env.text(names[0]), env.text(names[1])
    found = [address for address in servers if port in ("", str(port_of(address)))]
    # POD_IP may be another name for the listed host, so it only decides between several.
    if len(found) > 1:
        found = [address for address in found if host_of(address) == host]
    if len(found) != 1:
        raise env.error("cannot find this server in the list", *names)
    return servers.index(found[0])


def _parameter_server_role(env: Variables) -> Role | None:
    """From fleetrun's variables or from Fluid's."""
    kind_name = env.first_set("TRAINING_ROLE", "PADDLE_TRAINING_ROLE")
    kind, servers = env.text(kind_name).upper(), _server_addresses(env)
    if not servers:
        if kind == "PSERVER":
            raise env.error("the list of servers is missing", kind_name, _SERVERS, _FLUID_SERVERS)
        return None
    if kind not in ("PSERVER", "TRAINER"):
        listed = env.first_set(_SERVERS, _FLUID_SERVERS)
        raise env.error("with servers, the role must be PSERVER or TRAINER", kind_name, listed)
    if env.text("PADDLE_TRAINING_ROLE").upper() not in ("", kind):
        raise env.error("two roles are given", kind_name, "PADDLE_TRAINING_ROLE")

    fluid = _SERVERS not in env
    size_name = env.first_set("PADDLE_TRAINERS", _SIZE) if fluid else _SIZE
    workers = env.addresses(_WORKERS)
    size = _world_size(env, size_name, workers)
    role = Role(
        "server" if kind == "PSERVER" else "worker",
        _server_rank(env, servers) if kind == "PSERVER" else env.rank(_RANK, size, size_name),
        size,
        workers=workers,
        servers=servers,
        source="Fluid's variables" if fluid else "Paddle's parameter-server variables",
    )
    return _placed(role, env, "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE")


def _scheduled_role(env: Variables) -> Role | None:
    """From `srun`, or from the variables that PyTorchJob platforms set."""
    task = slurm_role(env)
    # Batch scripts often export WORLD_SIZE for all tasks, and leave the rank to Slurm.
    if "WORLD_SIZE" not in env or ("SLURM_JOB_ID" in env and "RANK" not in env):
        if not task and "MASTER_ADDR" in env and env.number("RANK", 0):
            raise env.error("the number of ranks is missing", "RANK", "WORLD_SIZE")
        return task
    size = env.number("WORLD_SIZE", least=1)
    if task and task.world_size == size:
        return task
    rank = env.rank("RANK", size, "WORLD_SIZE")
    if size == 1:
        return Role(source="RANK and WORLD_SIZE")
    master = f"{env.text('MASTER_ADDR')}:{env.text('MASTER_PORT')}"
    env.address(master, "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
    role = Role("worker", rank, size, master=master, source="RANK and WORLD_SIZE")
    return _placed(role, env, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
