"""One worker or server, as the launcher sees it: its output, signals and end."""

import fcntl
import os
import re
import signal
import subprocess
import sys
import termios
import threading
import time
import tty
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BufferedReader

from fleettrain.launch.exit_status import ExitStatus
from fleettrain.launch.layout import Task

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


class Process:
    """The host's first process keeps the terminal; the others' lines get a label."""

    def __init__(
        self, task: Task, command: Sequence[str], env: Mapping[str, str], first: bool
    ) -> None:
        self.task = task
        self.code: int | None = None
        self.ended_at = float("inf")
        self.signalled = False
        self._label = b"" if first else f"[{task}] ".encode()
        self._tail = b""
        pipes = {2: _terminal_like_ours() if os.isatty(2) and first else os.pipe()}
        if not first:
            pipes[1] = os.pipe()
        self.popen = subprocess.Popen(
            [sys.executable, "-u", "--", *command],
            env=env,
            stdin=None if first else subprocess.DEVNULL,
            stdout=None if first else pipes[1][1],
            stderr=pipes[2][1],
            start_new_session=True,  # Ctrl-C is for us to pass on
        )
        self.threads = [threading.Thread(target=self._wait, daemon=True)]
        for target, (reader, writer) in pipes.items():
            os.close(writer)
            arguments = os.fdopen(reader, "rb"), target
            self.threads.append(threading.Thread(target=self._relay, args=arguments, daemon=True))
        for thread in self.threads:
            thread.start()

    def send(self, number: int) -> None:
        """Send a signal, unless the process has ended."""
        if self.code is None:
            self.signalled = True
            self.popen.send_signal(number)

    def _wait(self) -> None:
        code = self.popen.wait()
        self.ended_at, self.code = time.monotonic(), code

    def _relay(self, source: BufferedReader, target: int) -> None:
        read = source.readline if self._label else source.read1
        with source, suppress(OSError):  # a terminal's end of file is an error
            while data := read(_TAIL_BYTES):
                if target == 2:
                    self._tail = (self._tail + data)[-_TAIL_BYTES:]
                # Keep reading when nobody reads us, or the process would block.
                with suppress(OSError), open(target, "wb", closefd=False) as output:
                    output.write(self._label + data)

    def status(self) -> ExitStatus:
        """How the process ended, with its last traceback."""
        code = self.code or 0
        reason = f"{self.task} exited with code {code}"
        if code < 0 and self.signalled:  # that signal was the end of it, not the cause
            code, reason = 1, f"{self.task} failed"
        elif code == -signal.SIGKILL:
            return ExitStatus(128 - code, f"{self.task} was killed, perhaps for lack of memory")
        elif code < 0:
            reason = f"{self.task} was ended by signal {-code} ({signal.strsignal(-code)})"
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
