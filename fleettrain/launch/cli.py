"""The `fleettrain` command."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from fleettrain.config.yaml_file import read_yaml
from fleettrain.distributed.secret import TOKEN_VARIABLE
from fleettrain.errors import ConfigError, PeerError
from fleettrain.launch.job import OPTIONS, Job, make_job
from fleettrain.launch.local.supervisor import Supervisor
from fleettrain.launch.schedulers import kubernetes, slurm
from fleettrain.launch.schedulers.kubernetes import launcher
from fleettrain.utils.log import say
from fleettrain.utils.redact import HIDDEN
from fleettrain.utils.version import __version__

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


def _show(job: Job) -> int:
    scheduler, shown = _SCHEDULERS.get(job.scheduler or ""), job.redacted()
    if scheduler is kubernetes:  # or it would make one up, and print it
        shown = replace(shown, env=shown.env | {TOKEN_VARIABLE: HIDDEN})
    text = scheduler.render(shown) if scheduler else Supervisor(shown).describe()
    if HIDDEN in text:
        note = f"Secrets are shown as {HIDDEN}. Fill them in, or launch without --dry-run."
        say(note)
        text += f"# {note}\n"
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))  # the same bytes in any locale
    return 0


def _launch(job: Job) -> int:
    # What a dry run prints starts this launcher on each node. A job may not need the token.
    others = [value for name, value in os.environ.items() if name != TOKEN_VARIABLE]
    if any(HIDDEN in text for text in [*job.command, *others]):
        raise ConfigError(
            f"an argument or a variable holds {HIDDEN}, which a dry run shows in place of a "
            "secret. Fill it in, or submit the job with `fleettrain launch --conf`."
        )
    if job.scheduler == "kubernetes":
        return kubernetes.submit(job)
    if not job.scheduler:
        return launcher.run(job) if os.environ.pop(launcher.VARIABLE, "") else Supervisor(job).run()
    data = slurm.render(job).encode(errors="surrogateescape")
    try:
        env = slurm.outside_any_job(os.environ)
        return subprocess.run(slurm.SUBMIT, input=data, env=env).returncode
    except FileNotFoundError:
        raise ConfigError(
            f"{slurm.SUBMIT[0]} is not installed here. --dry-run prints the job instead."
        ) from None


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, by default the process's own, and return its exit code."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments.action == "doctor":
            from fleettrain.launch.doctor import examine

            return examine()
        return (_show if arguments.dry_run else _launch)(_read_job(arguments))
    except (ConfigError, PeerError) as error:
        say(str(error))
        return 2 if isinstance(error, ConfigError) else 1
