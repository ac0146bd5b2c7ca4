"""The `fleettrain` command."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence

from fleettrain import __version__
from fleettrain.errors import ConfigError, PeerError
from fleettrain.launch.job import OPTIONS, Job, make_job
from fleettrain.launch.local.supervisor import Supervisor
from fleettrain.launch.schedulers import kubernetes, slurm
from fleettrain.utils.log import say
from fleettrain.utils.yaml_file import read_yaml

_SCHEDULERS = {"slurm": slurm, "kubernetes": kubernetes}


def _parser() -> argparse.ArgumentParser:
    # With abbreviations on, argparse would also match the script's flags against ours.
    parser = argparse.ArgumentParser("fleettrain", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fleettrain {__version__}")
    commands = parser.add_subparsers(dest="action", required=True)
    commands.add_parser("doctor", help="check the installation and run a two-process job")
    launch = commands.add_parser(
        "launch",
        help="run a script on this host, on several, or through Slurm or Kubernetes",
        usage="fleettrain launch [options] script.py [arguments]",
        allow_abbrev=False,
    )
    aliases = {"trainer_num": ["--worker_num"]}
    for name, text in OPTIONS.items():
        launch.add_argument(f"--{name}", *aliases.get(name, []), help=text, metavar="X")
    launch.add_argument("--conf", metavar="job.yml", help="these options and a scheduler's")
    launch.add_argument("--dry-run", "--dry_run", action="store_true", help="only print the job")
    launch.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def _read_job(arguments: argparse.Namespace) -> Job:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("name the script: fleettrain launch [options] script.py [arguments]")
    flags = {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}
    if arguments.conf is None:
        return make_job(flags, command, "launch")
    where = f"{arguments.conf} with the options given" if flags else arguments.conf
    return make_job(read_yaml(arguments.conf) | flags, command, where)


def _launch(job: Job, dry_run: bool) -> int:
    scheduler = _SCHEDULERS.get(job.scheduler or "")
    if not scheduler and not dry_run:
        return Supervisor(job).run()
    text = scheduler.render(job) if scheduler else Supervisor(job).describe()
    data = text.encode(errors="surrogateescape")  # the same bytes in any locale
    if dry_run or not scheduler:
        sys.stdout.buffer.write(data)
        return 0
    try:
        env = slurm.outside_any_job(os.environ)
        return subprocess.run(scheduler.SUBMIT, input=data, env=env).returncode
    except FileNotFoundError:
        raise ConfigError(
            f"{scheduler.SUBMIT[0]} is not installed here. --dry-run prints the job instead."
        ) from None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.action == "doctor":
            from fleettrain.launch.doctor import examine

            return examine()
        return _launch(_read_job(arguments), arguments.dry_run)
    except (ConfigError, PeerError) as error:
        say(str(error))
        return 2 if isinstance(error, ConfigError) else 1
