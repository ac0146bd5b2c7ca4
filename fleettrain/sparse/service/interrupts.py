"""Keeping Ctrl-C out of the places where it does harm.

Inside gRPC it can leave a channel's lock held, which then blocks other threads for good. Paddle's
gradient hooks and numba turn it into errors of their own, and a destructor swallows it.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block ends. A second one interrupts at once."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _heed_the_next)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, signal.default_int_handler) is not _heed_the_next:
            raise KeyboardInterrupt


def _heed_the_next(number: int, frame: object) -> None:
    # Not the default handler itself, which an inner block would take for a fresh start.
    signal.signal(number, lambda *arguments: signal.default_int_handler(*arguments))
