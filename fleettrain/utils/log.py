"""Messages for the person who watches the run."""

import sys

from tqdm import tqdm

from fleettrain.utils.redact import redact


def say(message: str) -> None:
    """Print one line to standard error, without secrets and without tearing a progress bar."""
    tqdm.write(f"fleettrain: {redact(message)}", file=sys.stderr)
