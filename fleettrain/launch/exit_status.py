"""How one attempt at a job ended."""

import signal
from dataclasses import dataclass

# Checkpoint's exit codes after it has saved on a signal.
STOP_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)

# Slurm signals every process of a step. This signal is ignored by all but the launcher, so data
# loaders and servers live until the workers have saved.
TIME_LIMIT_SIGNAL = signal.SIGURG
SAVED_AT_TIME_LIMIT = 128 + TIME_LIMIT_SIGNAL


@dataclass(frozen=True)
class ExitStatus:
    """An exit code, and what to tell the user about it."""

    code: int = 0
    reason: str = ""  # one line
    details: str = ""  # the traceback, or the last lines of output
    secondary: bool = False  # it only reports that another process is gone
    elsewhere: bool = False  # another host has the details

    def __str__(self) -> str:
        return f"{self.reason}:\n{self.details}" if self.details else self.reason
