"""What fleetrun starts for each process: it runs the script and reports to `fleettrain launch`.

fleetrun cannot say which process ended first or how, and writes every variable to its logs. So the
environment, the output streams, signals and the exit code go over a private socket instead.
This file runs on its own, with nothing but the standard library.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress


def main(socket_path: str) -> int:
    signals = []
    for number in (signal.SIGTERM, signal.SIGINT):  # these reach the script's whole group
        signal.signal(number, lambda number, _: signals.append(number))
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(socket_path)
    launcher.sendall(f"{os.environ.get('PADDLE_MASTER', '')}\n".encode())
    stdin, stdout, stderr = socket.recv_fds(launcher, 1, 3)[1]
    orders = launcher.makefile("rb")
    command, env = json.loads(orders.readline())
    script = subprocess.Popen(
        [part.encode("latin-1") for part in command],
        env={name.encode("latin-1"): value.encode("latin-1") for name, value in env.items()},
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
    )

    def report() -> None:
        with suppress(OSError):
            launcher.sendall(f"{script.wait()} {len(signals)}\n".encode())

    threading.Thread(target=report, daemon=True).start()
    with suppress(OSError):
        for line in orders:
            script.send_signal(int(line))
    if script.returncode is None:  # the launcher was killed
        os.killpg(0, signal.SIGKILL)
    return script.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
