"""Making up for what Paddle's launcher, fleetrun, leaks. Imports nothing of Paddle."""

import os
from contextlib import suppress
from pathlib import Path


def protect_logs() -> None:
    """Under fleetrun, make private the files to which it has copied the environment."""
    if not (folder := os.environ.get("PADDLE_LOG_DIR")):
        return
    patterns = "envlog.*", "backup_env.*.json", "*.??????.log"  # the last is job.pod.log
    paths = [path for pattern in patterns for path in Path(folder).glob(pattern)]
    if os.environ.get("FLEETTRAIN_TOKEN"):  # Paddle 3 also prints it when a process fails
        paths.append(Path(f"/proc/{os.getppid()}/fd/2"))
    for path in paths:
        with suppress(OSError):  # another user's
            if path.is_file():
                path.chmod(0o600)
