"""Making up for what Paddle's launcher, fleetrun, leaks. Imports nothing of Paddle."""

import os
from contextlib import suppress
from pathlib import Path


def protect_logs() -> None:
    """Under fleetrun, make private the files to which it has copied the environment."""
    if not (folder := os.environ.get("PADDLE_LOG_DIR")):
        return
    for pattern in ("envlog.*", "backup_env.*.json", "*.??????.log"):  # the last is job.pod.log
        for path in Path(folder).glob(pattern):
            with suppress(OSError):  # another user's
                path.chmod(0o600)
