"""This host among the job's hosts: its place, and how the others are doing."""

import re
import secrets
import socket
import time
from collections.abc import Sequence

from fleettrain.distributed.liveness import Silence
from fleettrain.distributed.network import close_to_other_hosts, is_here
from fleettrain.distributed.variables import host_of, port_of
from fleettrain.errors import ConfigError
from fleettrain.launch.exit_status import ExitStatus
from fleettrain.launch.local.board import Board, post

_NEWS_SECONDS = 0.5
_SILENT_SECONDS = 60


def own_node(endpoints: Sequence[str]) -> int:
    """The place of this host among the endpoints."""
    here = [node for node, endpoint in enumerate(endpoints) if is_here(endpoint)]
    if endpoints and len(here) != 1:
        raise ConfigError(
            f"{len(here)} of the endpoints {','.join(endpoints)} are addresses of this host "
            f"({socket.gethostname()}). List each host once, or give --node_rank."
        )
    return here[0] if here else 0


class Hosts:
    """One attempt's hosts, which start together and end together through the first one's board.

    Launchers with another `job` belong to another job. Those of one job must agree on `plan`.
    """

    def __init__(self, endpoints: Sequence[str], node: int, plan: str, job: str = "") -> None:
        self.node, self.several = node, len(endpoints) > 1
        self.endpoints = list(endpoints)  # with ours as the others can reach it
        self.attempt = self._launcher = secrets.token_hex(8)  # `join` makes it the first host's
        self.ip, self.launchers = "", list[str]()  # ours, and those that have joined
        self.missing = ""  # what `join` waits for
        self._listed, self._plan, self._job = endpoints, plan, job
        self._board: Board | None = None
        self._unfinished = set(range(len(endpoints))) - {node}
        self._silence, self._posted = Silence[int](), 0.0

    def locate(self) -> bool:
        """Find the addresses for an attempt. False while a name or a route is still missing."""
        ips = []
        try:
            for endpoint in self._listed:
                self.missing = f"the name {host_of(endpoint)} to resolve"
                ips.append(socket.gethostbyname(host_of(endpoint)))
            own, remote = ips[self.node], [ip for ip in ips if not ip.startswith("127.")]
            # For a while, the name of a pod's replacement still gives the old pod's address.
            if not is_here(f"{own}:0"):
                name = host_of(self._listed[self.node])
                self.missing = f"{name} to be an address of this host, which {own} is not"
                raise OSError
            # Debian maps a host's own name to 127.0.1.1, where no other host could reach it.
            if remote and own.startswith("127."):
                self.missing = f"a route to {remote[0]}"
                with socket.socket(type=socket.SOCK_DGRAM) as probe:
                    probe.connect((remote[0], 9))  # only picks the route; nothing is sent
                    own = probe.getsockname()[0]
                self.endpoints[self.node] = f"{own}:{port_of(self._listed[self.node])}"
            self.ip = own
        except (OSError, UnicodeError):
            time.sleep(1)
            return False
        return True

    def join(self) -> bool:
        """Whether every host is ready for this attempt. Ask again until they are."""
        if not self.several:
            return True
        if not self.locate():
            return False
        first = self._listed[0]
        if self.node == 0 and not self._board:
            self._open_board()
        time.sleep(_NEWS_SECONDS / 2)
        header, posts = self._post("waiting")
        if header and header.get("job") != self._job:
            raise ConfigError(f"another job's launcher is at {first}. Give this job another port.")
        self.attempt = str(header.get("attempt"))
        self.launchers = [posts[node][0] for node in sorted(posts)]
        absent = [name for node, name in enumerate(self._listed) if node not in posts]
        ended = f"the attempt before, or another job, to end on {first}"
        self.missing = (", ".join(absent) or ended) if header else f"the launcher on {first}"
        for node in self._unfinished:
            self._silence.heard(node)
        return not absent and posts[self.node][0] == self._launcher

    def _open_board(self) -> None:
        port = port_of(self._listed[0])
        try:
            self._board = Board(port, len(self._listed), self._job)
        except OSError as error:
            raise ConfigError(
                f"cannot listen at {self._listed[0]} ({error.strerror}). If another job has that "
                "port, give this job another."
            ) from None
        if all(map(is_here, self._listed)):
            close_to_other_hosts(port)

    def _post(self, state: str) -> tuple[dict[str, object], dict[int, list[str]]]:
        self._posted = time.monotonic()
        header = {"job": self._job, "attempt": self.attempt}
        return post(self._listed[0], header, self.node, self._launcher, f"{self._plan} {state}")

    def status(self, own: ExitStatus | None) -> ExitStatus | None:
        """The job's status, given this host's: any failure at once, success once all agree."""
        if not self.several:
            return own
        if time.monotonic() - self._posted < _NEWS_SECONDS:
            return None
        header, posts = self._post(f"{own.code} {own.reason}" if own else f"running {self._posted}")
        if own and own.code:
            return own
        posts = posts if header.get("attempt") == self.attempt else {}
        for node in self._unfinished & posts.keys():
            name, text = self._listed[node], posts[node][1]
            end = re.fullmatch(r"\w+ ([0-9]{1,3}) ([ -~]*)", text)
            self._silence.heard(node, text)
            if not text.startswith(self._plan):
                return ExitStatus(2, f"{name} was started with another number of processes")
            if end and int(end[1]):
                return ExitStatus(int(end[1]), f"on {name}, {end[2]}")
            if end:
                self._unfinished.remove(node)
                self._silence.forget(node)
        if lost := self._silence.longer_than(_SILENT_SECONDS):
            name = self._listed[lost[0]]
            return own or ExitStatus(1, f"lost contact with {name} for {_SILENT_SECONDS} s")
        return None if self._unfinished else own

    def close(self) -> None:
        """Take the board down, once the others have had time to read the status."""
        if self._board:
            time.sleep(max(0, self._posted + 4 * _NEWS_SECONDS - time.monotonic()))
            self._board.shutdown()
            self._board.server_close()
