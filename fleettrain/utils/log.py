"""Messages for the person who watches the run."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    """Print one line to standard error without tearing a progress bar."""
    tqdm.write(f"fleettrain: {message}", file=sys.stderr)
