"""One worker or server, as the launcher sees it: its output, signals and end."""

import fcntl
import json
import os
import re
import signal
import socket
import sys
import termios
import threading
import time
import tty
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BufferedReader

from fleettrain.launch.exit_status import STOP_CODES, ExitStatus
from fleettrain.launch.layout import Slot

TRACEBACK = "Traceback (most recent call last):"
_GAVE_UP = "fleettrain: PeerError"  # said without a traceback by a process that cannot raise
_TAIL_BYTES = 64 * 1024
_PEER_GONE = re.compile(r"PeerError|gloo::IoException|Connection (closed|reset) by peer")


def _terminal_like_ours() -> tuple[int, int]:
    """A pipe that looks like our terminal, so that the progress bar still draws itself."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


def _bytes_as_text(text: str) -> str:
    return os.fsencode(text).decode("latin-1")


class Process:
    """The host's first process keeps the terminal; the others' lines get a label."""

    def __init__(self, slot: Slot, keeper: socket.socket, first: bool) -> None:
        self.slot = slot
        self.code: int | None = None
        self.ended_at = float("inf")
        self.signalled = False
        self.threads: list[threading.Thread] = []
        self._keeper = keeper
        self._label = b"" if first else f"[{slot}] ".encode()
        self._tail = b""

    def start(self, command: Sequence[str], env: Mapping[str, str], hold: bool) -> None:
        """Start the script. With `hold`, fleetrun does not learn of its end, and so stays up."""
        pipes = {2: _terminal_like_ours() if os.isatty(2) and not self._label else os.pipe()}
        if self._label:
            pipes[1] = os.pipe()
        with open(os.devnull) as nothing:
            streams = [nothing.fileno(), pipes[1][1]] if self._label else [0, 1]
            socket.send_fds(self._keeper, [b"."], [*streams, pipes[2][1]])
        parts = [_bytes_as_text(part) for part in [sys.executable, "-u", "--", *command]]
        variables = {_bytes_as_text(name): _bytes_as_text(value) for name, value in env.items()}
        self._keeper.sendall(json.dumps([parts, variables]).encode() + b"\n")
        self.threads.append(threading.Thread(target=self._wait, args=(hold,), daemon=True))
        for target, (reader, writer) in pipes.items():
            os.close(writer)
            arguments = os.fdopen(reader, "rb"), target
            self.threads.append(threading.Thread(target=self._relay, args=arguments, daemon=True))
        for thread in self.threads:
            thread.start()

    def send(self, number: int) -> None:
        if self.code is None:
            self.signalled = True
            with suppress(OSError):
                self._keeper.sendall(f"{number:d}\n".encode())

    def _wait(self, hold: bool) -> None:
        code, signals = -signal.SIGKILL, 1  # if the keeper itself is ended
        with suppress(OSError, ValueError), self._keeper.makefile("rb") as reports:
            code, signals = map(int, reports.readline().split())
        self.signalled |= signals > 0
        self.ended_at, self.code = time.monotonic(), code
        # Once fleetrun sees a failure it gives the others three seconds, too few for a save.
        if not (hold or self.signalled or code in STOP_CODES):
            with suppress(OSError):
                self._keeper.shutdown(socket.SHUT_WR)

    def _relay(self, source: BufferedReader, target: int) -> None:
        read = source.readline if self._label else source.read1
        with source, suppress(OSError):  # a terminal's end of file is an error
            while data := read(_TAIL_BYTES):
                if target == 2:
                    self._tail = (self._tail + data)[-_TAIL_BYTES:]
                # Keep reading when nobody reads us, or the process would block.
                with suppress(OSError), open(target, "wb", closefd=False) as output:
                    output.write(self._label + data)

    def outcome(self) -> ExitStatus:
        code = self.code or 0
        reason = f"{self.slot} exited with code {code}"
        if code < 0 and self.signalled:  # that signal was the end of it, not the cause
            code, reason = 1, f"{self.slot} failed"
        elif code == -signal.SIGKILL:
            return ExitStatus(128 - code, f"{self.slot} was killed, perhaps for lack of memory")
        elif code < 0:
            reason = f"{self.slot} was ended by signal {-code} ({signal.strsignal(-code)})"
        text = self._tail.decode(errors="replace")
        last_lines = "\n".join(text.splitlines()[-20:])
        details = _last_traceback(text) or last_lines[max(last_lines.rfind(_GAVE_UP), 0) :]
        secondary = _PEER_GONE.search(details) is not None
        return ExitStatus(code if code >= 0 else 128 - code, reason, details.strip(), secondary)


def _last_traceback(text: str) -> str:
    """The last traceback with the ones that it is chained to, and whatever followed."""
    start = text.rfind(TRACEBACK)
    while start > 0 and text[:start].rstrip().endswith(("exception:", "exception occurred:")):
        start = max(text.rfind(TRACEBACK, 0, start), 0)
    return text[start:] if start >= 0 else ""
