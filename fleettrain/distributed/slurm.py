"""The role of a task that `srun` started."""

import os
import re
from contextlib import suppress

from fleettrain.distributed.role import Role
from fleettrain.distributed.variables import Variables


def first_host(node_list: str) -> str:
    """The first name of a list such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _tasks_on_node(env: Variables) -> int:
    """This node's entry in a list such as `2(x3),1`."""
    node = env.number("SLURM_NODEID", 0)
    for tasks, repeats in re.findall(
        r"(\d+)(?:\(x(\d+)\))?", env.text("SLURM_STEP_TASKS_PER_NODE")
    ):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    raise env.error("this node has no tasks", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID")


def _typed_into_a_shell(env: Variables) -> bool:
    """Under `srun --pty bash` the step has several tasks, but only one gets the command."""
    if "SLURM_PTY_PORT" not in env or env.text("SLURM_TASK_PID") == str(os.getpid()):
        return False
    import psutil

    return psutil.Process().terminal() is not None


def _in_a_batch_script(env: Variables) -> bool:
    """A job that was submitted from within a step inherits that step's variables."""
    import psutil

    with suppress(psutil.Error):
        starter = psutil.Process(env.number("SLURM_TASK_PID", os.getpid())).parent()
        title = " ".join(starter.cmdline()) if starter else ""
        return title.startswith(f"slurmstepd: [{env.text('SLURM_JOB_ID')}.batch")
    return False


def slurm_role(env: Variables) -> Role | None:
    """The role of a task in a step of several, and None anywhere else."""
    # SLURM_NTASKS and SLURM_PROCID are also set in a batch script, where no peer was started.
    size = env.number("SLURM_STEP_NUM_TASKS", 1, least=1)
    if size == 1 or _typed_into_a_shell(env) or _in_a_batch_script(env):
        return None
    # Steps that share a node need different ports, below those that the kernel hands out.
    port = 15000 + (env.number("SLURM_JOB_ID") * 17 + env.number("SLURM_STEP_ID", 0)) % 15000
    host = env.text("MASTER_ADDR") or first_host(env.text("SLURM_STEP_NODELIST"))
    master = f"{host}:{env.number('MASTER_PORT', port)}"
    local_size = _tasks_on_node(env)
    share = env.number("SLURM_CPUS_ON_NODE", 0) // local_size
    return Role(
        rank=env.rank("SLURM_PROCID", size, "SLURM_STEP_NUM_TASKS"),
        world_size=size,
        local_rank=env.rank("SLURM_LOCALID", local_size, "SLURM_STEP_TASKS_PER_NODE"),
        local_size=local_size,
        master=env.address(master, "SLURM_STEP_NODELIST", "MASTER_ADDR", "MASTER_PORT"),
        source="Slurm's variables",
        cores=env.number("SLURM_CPUS_PER_TASK", share) or None,
    )
