"""This host among the job's hosts: its place, and how the others are doing."""

import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from fleettrain.compat.fleetrun import Master
from fleettrain.distributed.variables import host_of, port_of
from fleettrain.errors import ConfigError
from fleettrain.launch.exit_status import ExitStatus

_NEWS_SECONDS = 0.5
_SILENT_SECONDS = 60


def _is_here(endpoint: str) -> bool:
    with suppress(OSError, UnicodeError), socket.socket() as probe:
        probe.bind((host_of(endpoint), 0))
        return True
    return False


def _own_node(endpoints: Sequence[str]) -> int:
    here = [node for node, endpoint in enumerate(endpoints) if _is_here(endpoint)]
    if endpoints and len(here) != 1:
        raise ConfigError(
            f"{len(here)} of the endpoints {','.join(endpoints)} are addresses of this host "
            f"({socket.gethostname()}). List each host once, or give --node_rank."
        )
    return here[0] if here else 0


class Hosts:
    """fleetrun makes the hosts start together. Through its store, they also end together."""

    def __init__(self, endpoints: Sequence[str], node_rank: int | None, plan: str) -> None:
        self.node = _own_node(endpoints) if node_rank is None else node_rank
        self.endpoints = list(endpoints)  # with ours as the others can reach it
        self.master: Master | None = None  # with several hosts
        self._listed, self._plan = endpoints, plan
        self._obstacle = ""

    def locate(self) -> bool:
        """Find the addresses for an attempt. False while a name or a route is still missing."""
        if len(self._listed) < 2:
            return True
        ips = []
        try:
            for endpoint in self._listed:
                self._obstacle = f"the name {host_of(endpoint)} to resolve"
                ips.append(socket.gethostbyname(host_of(endpoint)))
            own, remote = ips[self.node], [ip for ip in ips if not ip.startswith("127.")]
            # For a while, the name of a pod's replacement still gives the old pod's address.
            if not _is_here(f"{own}:0"):
                name = host_of(self._listed[self.node])
                self._obstacle = f"{name} to be an address of this host, which {own} is not"
                raise OSError
            # Debian maps a host's own name to 127.0.1.1, where no other host could reach it.
            if remote and own.startswith("127."):
                self._obstacle = f"a route to {remote[0]}"
                with socket.socket(type=socket.SOCK_DGRAM) as probe:
                    probe.connect((remote[0], 9))  # only picks the route; nothing is sent
                    own = probe.getsockname()[0]
                self.endpoints[self.node] = f"{own}:{port_of(self._listed[self.node])}"
        except (OSError, UnicodeError):
            time.sleep(1)
            return False
        # The others keep the first host's name, which outlasts the address of a replaced pod.
        address = self._listed[0] if self.node else f"{own}:{port_of(self._listed[0])}"
        self.master, self._obstacle = Master(address, own, self.node, len(ips)), ""
        return True

    def missing(self) -> str:
        if self._obstacle or not self.master:
            return self._obstacle or "fleetrun"
        if not (arrived := self.master.arrived()):
            return f"fleetrun to answer on {self._listed[0]}"
        absent = [name for node, name in enumerate(self._listed) if str(node) not in arrived]
        return ", ".join(absent) or f"the attempt before to end on {self._listed[0]}"

    def begin(self, attempt_id: str) -> None:
        self._prefix = f"/fleettrain/{attempt_id}/"
        self._posted = 0.0
        others = set(range(len(self._listed))) - {self.node}
        self._unfinished = dict.fromkeys(others, ("", time.monotonic()))

    def outcome(self, own: ExitStatus | None) -> ExitStatus | None:
        """The job's outcome, given this host's: any failure at once, success once all agree."""
        if not self.master:
            return own
        now = time.monotonic()
        if now - self._posted < _NEWS_SECONDS:
            return None
        self._posted = now
        state = f"{own.code} {own.reason}" if own else f"running {now}"
        self.master.put(f"{self._prefix}{self.node}", f"{self._plan} {state}")
        if own and own.code:
            return own
        entries = self.master.get(self._prefix)
        for node, (before, since) in list(self._unfinished.items()):
            name, entry = self._listed[node], entries.get(str(node), before)
            end = re.fullmatch(r"\w+ ([0-9]{1,3}) ([ -~]*)", entry)
            if entry and not entry.startswith(self._plan):
                return ExitStatus(2, f"{name} was started with another number of processes")
            if end and int(end[1]):
                return ExitStatus(int(end[1]), f"on {name}, {end[2]}")
            if end:
                del self._unfinished[node]
            elif entry != before:
                self._unfinished[node] = entry, now
            elif now - since > _SILENT_SECONDS:
                return own or ExitStatus(1, f"lost contact with {name} for {_SILENT_SECONDS} s")
        return None if self._unfinished else own

    def linger(self) -> None:
        """Keep the store up until the others have read the outcome."""
        if self.master:
            time.sleep(max(0, self._posted + 4 * _NEWS_SECONDS - time.monotonic()))
