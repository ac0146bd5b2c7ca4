"""A job as an `sbatch` script, which starts one launcher on each node."""

import math
import re
import shlex
import sys
from collections.abc import Mapping

from fleettrain.launch.exit_status import SAVED_AT_TIME_LIMIT, TIME_LIMIT_SIGNAL
from fleettrain.launch.job import Job
from fleettrain.launch.settings import Settings

SUBMIT = ["sbatch"]

_CORES_PER_GPU = 5  # about what decodes JPEGs as fast as an A100 trains ResNet-50 on them
_PASSED_ON = [
    "job_name",
    "time",
    "partition",
    "account",
    "qos",
    "constraint",
    "mem",
    "cpus_per_task",
    "output",
]
KEYS = [*_PASSED_ON, "nodes", "gpus_per_node", "options", "setup", "python"]
_SET_HERE = ("--nodes", "--ntasks", "--ntasks-per-node", "--signal")
_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_HINT", "SLURM_UMASK")

_SCRIPT = """\
#!/bin/bash
{directives}

set -e
{setup}
# Some versions of srun do not take this over from sbatch.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
port=$((10000 + SLURM_JOB_ID % 400 * 50))
export FLEETTRAIN_ENDPOINTS=$(scontrol show hostnames | sed "s/$/:$port/" | paste -sd,)

# The launchers end each other, so srun must not cut a save short.
# Left alone, it would also repeat an --export=NONE of sbatch's, and drop the variables above.
status=0
srun --kill-on-bad-exit=0 --wait=0 --export=ALL \\
  /bin/sh -c 'exec "$0" -m fleettrain launch {place}"$@"' \\
  {command} || status=$?

# The launcher gives this code when the workers have saved before the time limit.
if [ "$status" -eq {saved} ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""
_PLACE = '--endpoints="$FLEETTRAIN_ENDPOINTS" --node_rank="$SLURM_NODEID" '


def _directive(option: str) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, but expands nothing."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w%./:,@+-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _seconds(limit: str) -> int:
    """A time limit in one of sbatch's six forms, or 0 for none. sbatch judges any other text."""
    if not (match := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", limit)):
        return 0
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86_400 + sum(n * u for n, u in zip(parts, units, strict=False))


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """sbatch hands on the variables of a job that it runs in, and srun reads them as options."""
    stale = ("SLURM_", "SRUN_") if "SLURM_JOB_ID" in env else ()
    return {
        name: value
        for name, value in env.items()
        if not name.startswith(stale) or name.startswith(_CLIENT_SETTINGS)
    }


def render(job: Job) -> str:
    """The script for `sbatch`."""
    settings = Settings(job.scheduler_settings, KEYS, "slurm")
    nodes = settings.number("nodes", 1)
    gpus = settings.number("gpus_per_node", len(job.gpus), least=0, most=1024)
    job.check_nodes(nodes)
    extra = settings.texts("options")
    named = {"job_name": job.name}
    if not any(option.startswith(("--exclusive", "--cpus-per")) for option in extra):
        # Slurm's default is one core for the task, which is the launcher with all its processes.
        workers = math.ceil(job.trainer_num / nodes) or job.nproc_per_node or gpus or 1
        cores = max(workers, _CORES_PER_GPU * gpus)
        named["cpus_per_task"] = str(cores + math.ceil(job.server_num / nodes))
    named |= {key: settings.text(key) for key in _PASSED_ON if key in settings}
    for key, value in named.items():
        if not value.isprintable():
            raise settings.error(key, "one line of text")
    # The signal to save may come a minute early, and would stop such a job as it starts.
    if 0 < _seconds(settings.text("time")) <= job.grace_period + 60:
        raise settings.error("time", f"over a minute more than grace_period, {job.grace_period} s")
    if not all(re.fullmatch(r"--[a-z-]+(=.+)?", text) and text.isprintable() for text in extra):
        raise settings.error("options", "a list of sbatch options, each --name or --name=value")
    if any(option.partition("=")[0] in _SET_HERE for option in extra):
        wanted = f"without {', '.join(_SET_HERE)} (use nodes, nproc_per_node and grace_period)"
        raise settings.error("options", wanted)
    options = [
        *(f"--{key.replace('_', '-')}={value}" for key, value in named.items()),
        f"--nodes={nodes}",
        "--ntasks-per-node=1",
        *([f"--gres=gpu:{gpus}"] if gpus else []),
        "--requeue",
        "--open-mode=append",
        f"--signal={TIME_LIMIT_SIGNAL.name.removeprefix('SIG')}@{job.grace_period}",
        *extra,
    ]
    exports = [f"export {name}={shlex.quote(value)}" for name, value in job.env.items()]
    return _SCRIPT.format(
        directives="\n".join(map(_directive, options)),
        setup="\n".join([*settings.texts("setup"), *exports]),
        place=_PLACE if nodes > 1 else "",
        command=shlex.join([settings.text("python", sys.executable), *job.node_arguments(gpus)]),
        saved=SAVED_AT_TIME_LIMIT,
    )
