"""Running a job on this host: attempts, signals and the report of a failure."""

import hashlib
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fleettrain.distributed.variables import JOB_ID
from fleettrain.errors import ConfigError, PeerError
from fleettrain.launch import layout
from fleettrain.launch.exit_status import (
    SAVED_AT_TIME_LIMIT,
    STOP_CODES,
    TIME_LIMIT_SIGNAL,
    ExitStatus,
)
from fleettrain.launch.job import Job
from fleettrain.launch.local.hosts import Hosts, own_node
from fleettrain.launch.local.processes import Processes
from fleettrain.utils.log import say

_POLL_SECONDS = 0.05
_SECONDS_AFTER_FAILURE = 10


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


class Supervisor:
    """Starts this host's share of `job`, and sees it through."""

    _hosts_class = Hosts

    def __init__(self, job: Job) -> None:
        if not Path(job.command[0]).exists():
            raise ConfigError(
                f"the script {job.command[0]} does not exist. "
                "Check the path; the launcher's own options come before it"
            )
        self._job = job
        self._gpus = layout.select_gpus(job)
        self._tasks = layout.make_tasks(job, self._gpus)
        self._node = own_node(job.endpoints) if job.node_rank is None else job.node_rank
        self._variables(job.endpoints)  # refuse clashing ports before waiting for anyone
        self._signals: list[int] = []
        self._restarts = 0

    def _variables(self, endpoints: Sequence[str]) -> dict[layout.Task, dict[str, str]]:
        addresses = layout.assign_addresses(self._tasks, endpoints)
        return layout.role_variables(self._tasks, addresses, self._node, self._gpus)

    def describe(self) -> str:
        """The command of each of this host's processes."""
        lines = []
        for task, variables in self._variables(self._job.endpoints).items():
            pairs = [f"{name}={value}" for name, value in (self._job.env | variables).items()]
            lines += [f"# {task}", shlex.join(["env", *pairs, sys.executable, *self._job.command])]
        return "\n".join(lines) + "\n"

    def _catch_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, TIME_LIMIT_SIGNAL):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda number, _: self._signals.append(number))

    def run(self) -> int:
        """Run the job, with its restarts, and return the launcher's exit code."""
        self._catch_signals()
        while True:
            status = self._attempt()
            if status.code:
                say(str(status))
            if not status.code or self._signals or self._restarts == self._job.max_restarts:
                return status.code
            self._restarts += 1
            say(f"restart {self._restarts} of {self._job.max_restarts}")
            time.sleep(1)

    def _await_hosts(self, hosts: Hosts) -> ExitStatus | None:
        """None once all are ready, or else why the attempt ends here."""
        timeout, start, told = self._job.join_timeout, time.monotonic(), False
        while not self._signals:
            if hosts.join():
                return None
            if time.monotonic() - start > timeout:
                raise PeerError(
                    f"gave up after {timeout} s of waiting for {hosts.missing}. "
                    "Run the same command on every host, or raise --join_timeout"
                )
            if time.monotonic() - start > 10 and not told:
                say(f"waiting up to {timeout} s for {hosts.missing}")
                told = True
        return self._stop_request()

    def _attempt(self) -> ExitStatus:
        job = self._job
        name = _digest([Path(job.command[0]).name, len(job.endpoints)])
        hosts = self._hosts_class(job.endpoints, self._node, _digest(self._tasks), name)
        with closing(hosts), closing(Processes()) as processes:
            if status := self._await_hosts(hosts):
                return status
            shared = layout.shared_environment(job)
            shared |= {"FLEETTRAIN_RESTARTS": str(self._restarts), JOB_ID: hosts.attempt}
            variables = self._variables(hosts.endpoints)
            processes.start(job.command, {task: shared | own for task, own in variables.items()})
            while not (status := hosts.status(self._own_status(processes))):
                time.sleep(_POLL_SECONDS)
            if status.code:
                self._wind_down(processes, status)
        if self._signals:
            return self._status_of_stop(processes)
        own = processes.first_failure()
        if own and own.secondary and hosts.several:
            if not status.secondary:
                return status  # another host's report says more than a missed peer here
            return replace(own, reason=f"{own.reason} after losing a peer; see the other hosts")
        return own or status

    def _own_status(self, processes: Processes) -> ExitStatus | None:
        return self._stop_request() if self._signals else processes.poll()

    def _stop_request(self) -> ExitStatus:
        first = signal.Signals(self._signals[0])
        passed_on = signal.SIGINT if first == signal.SIGINT else signal.SIGTERM
        cause = "the time limit" if first == TIME_LIMIT_SIGNAL else first.name
        return ExitStatus(128 + passed_on, f"the job was stopped by {cause}")

    def _wind_down(self, processes: Processes, status: ExitStatus) -> None:
        """Ask the workers to stop, and wait for them. The servers stay up for their last save."""
        saving = status.code in STOP_CODES
        seconds = self._job.grace_period if saving else _SECONDS_AFTER_FAILURE
        if self._signals:
            say(f"stopping: the workers have {seconds} s to save. Ctrl-C ends them at once.")
        for worker in processes.workers:
            worker.send(status.code - 128 if saving else signal.SIGTERM)
        # Workers leave together after a save. A host of servers alone has to wait for those.
        awaited = processes.workers or (processes.all if saving else [])
        deadline = time.monotonic() + seconds
        while any(process.code is None for process in awaited):
            if time.monotonic() > deadline or signal.SIGINT in self._signals[1:]:
                late = ", ".join(str(process.task) for process in awaited if process.code is None)
                say(f"killing {late}, which did not stop")
                return
            time.sleep(_POLL_SECONDS)

    def _status_of_stop(self, processes: Processes) -> ExitStatus:
        request = self._stop_request()
        workers = processes.workers
        if workers and all(worker.code == 0 for worker in workers):
            return ExitStatus()
        for worker in workers:
            own = worker.status()
            if (worker.code or 0) > 0 and own.code not in STOP_CODES and not own.secondary:
                return own  # the save failed
        # Without a checkpoint, a job that goes back into the queue would start over for ever.
        main_saved = any(w.task.rank == 0 and w.code in STOP_CODES for w in workers)
        if self._signals[0] == TIME_LIMIT_SIGNAL and main_saved:
            return ExitStatus(SAVED_AT_TIME_LIMIT, "saved before the time limit")
        return request
