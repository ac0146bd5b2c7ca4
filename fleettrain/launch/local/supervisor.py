"""Running a job on this host: attempts, signals and the report of a failure."""

import hashlib
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fleettrain.errors import ConfigError, PeerError
from fleettrain.launch import layout
from fleettrain.launch.exit_status import (
    SAVED_AT_TIME_LIMIT,
    STOP_CODES,
    TIME_LIMIT_SIGNAL,
    ExitStatus,
)
from fleettrain.launch.job import Job
from fleettrain.launch.local.hosts import Hosts
from fleettrain.launch.local.processes import Processes
from fleettrain.utils.log import say

T = TypeVar("T")

_POLL_SECONDS = 0.05
_SECONDS_AFTER_FAILURE = 10


class Supervisor:
    def __init__(self, job: Job) -> None:
        if not Path(job.command[0]).exists():
            raise ConfigError(f"the script {job.command[0]} does not exist")
        self._job = job
        self._gpus = layout.select_gpus(job)
        self._slots = layout.make_slots(job, self._gpus)
        plan = hashlib.sha256(repr(self._slots).encode()).hexdigest()
        self._hosts = Hosts(job.endpoints, job.node_rank, plan)
        self._variables(job.endpoints)  # refuse clashing ports before waiting for anyone
        self._signals: list[int] = []

    def _variables(self, endpoints: Sequence[str]) -> dict[layout.Slot, dict[str, str]]:
        addresses = layout.assign_addresses(self._slots, endpoints)
        return layout.role_variables(self._slots, addresses, self._hosts.node, self._gpus)

    def describe(self) -> str:
        """The command of each of this host's processes."""
        lines = []
        for slot, variables in self._variables(self._job.endpoints).items():
            pairs = [f"{name}={value}" for name, value in (self._job.env | variables).items()]
            lines += [f"# {slot}", shlex.join(["env", *pairs, sys.executable, *self._job.command])]
        return "\n".join(lines) + "\n"

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, TIME_LIMIT_SIGNAL):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda number, _: self._signals.append(number))
        restarts = 0
        while True:
            outcome = self._attempt(restarts)
            if outcome.code:
                say(f"{outcome.reason}:\n{outcome.details}" if outcome.details else outcome.reason)
            if not outcome.code or self._signals or restarts == self._job.max_restarts:
                return outcome.code
            restarts += 1
            say(f"restart {restarts} of {self._job.max_restarts}")
            time.sleep(1)

    def _wait_until(self, result: Callable[[], T | None], missing: Callable[[], str]) -> T | None:
        """Wait for the other hosts. None means that we were told to stop."""
        timeout, start, told = self._job.join_timeout, time.monotonic(), False
        while not self._signals:
            if value := result():
                return value
            if time.monotonic() - start > timeout:
                raise PeerError(f"gave up after {timeout} s of waiting for {missing()}")
            if time.monotonic() - start > 10 and not told:
                say(f"waiting up to {timeout} s for {missing()}")
                told = True
            time.sleep(_POLL_SECONDS)
        return None

    def _attempt(self, restarts: int) -> ExitStatus:
        job, hosts = self._job, self._hosts
        if not self._wait_until(hosts.locate, hosts.missing):
            return self._stop_request()
        count = sum(slot.node == hosts.node for slot in self._slots)
        with closing(Processes(count, hosts.master)) as processes:
            ready = self._wait_until(processes.ready, hosts.missing) or self._stop_request()
            if ready.code:
                return ready
            shared = layout.shared_environment(job) | {"FLEETTRAIN_RESTARTS": str(restarts)}
            variables = self._variables(hosts.endpoints)
            processes.start(job.command, {slot: shared | own for slot, own in variables.items()})
            hosts.begin(processes.attempt_id)
            outcome = self._watch(processes)
            if outcome.code:
                self._wind_down(processes, outcome)
            hosts.linger()
        if self._signals:
            return self._outcome_of_stop(processes)
        own = processes.first_failure()
        if own and own.secondary and hosts.master:
            if not outcome.secondary:
                return outcome  # another host's report says more than a missed peer here
            return replace(own, reason=f"{own.reason} after losing a peer; see the other hosts")
        return own or outcome

    def _watch(self, processes: Processes) -> ExitStatus:
        while True:
            own = self._stop_request() if self._signals else processes.poll()
            if outcome := self._hosts.outcome(own):
                return outcome
            time.sleep(_POLL_SECONDS)

    def _stop_request(self) -> ExitStatus:
        first = signal.Signals(self._signals[0])
        passed_on = signal.SIGINT if first == signal.SIGINT else signal.SIGTERM
        cause = "the time limit" if first == TIME_LIMIT_SIGNAL else first.name
        return ExitStatus(128 + passed_on, f"the job was stopped by {cause}")

    def _wind_down(self, processes: Processes, outcome: ExitStatus) -> None:
        """Ask the workers to stop, and wait for them. The servers stay up for their last save."""
        saving = outcome.code in STOP_CODES
        seconds = self._job.grace_period if saving else _SECONDS_AFTER_FAILURE
        if self._signals:
            say(f"stopping: the workers have {seconds} s to save. Ctrl-C ends them at once.")
        for worker in processes.workers:
            worker.send(outcome.code - 128 if saving else signal.SIGTERM)
        # Workers leave together after a save. A host of servers alone has to wait for those.
        awaited = processes.workers or (processes.all if saving else [])
        deadline = time.monotonic() + seconds
        while any(process.code is None for process in awaited):
            if time.monotonic() > deadline or signal.SIGINT in self._signals[1:]:
                late = ", ".join(str(process.slot) for process in awaited if process.code is None)
                say(f"killing {late}, which did not stop")
                return
            time.sleep(_POLL_SECONDS)

    def _outcome_of_stop(self, processes: Processes) -> ExitStatus:
        request = self._stop_request()
        workers = processes.workers
        if workers and all(worker.code == 0 for worker in workers):
            return ExitStatus()
        for worker in workers:
            own = worker.outcome()
            if (worker.code or 0) > 0 and own.code not in STOP_CODES and not own.secondary:
                return own  # the save failed
        # Without a checkpoint, a job that goes back into the queue would start over for ever.
        main_saved = any(w.slot.rank == 0 and w.code in STOP_CODES for w in workers)
        if self._signals[0] == TIME_LIMIT_SIGNAL and main_saved:
            return ExitStatus(SAVED_AT_TIME_LIMIT, "saved before the time limit")
        return request
