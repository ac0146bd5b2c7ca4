"""Putting off SIGTERM and Ctrl-C until the work is saved, or has reached a safe place."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGINT)
_TERM = {signal.SIGTERM}
_deferring: list[int] = []  # this process's id, once for each `deferred` block that it is in
_forking = threading.local()


@contextmanager
def _recorded(
    numbers: Sequence[int], received: dict[int, float], pause: float, notify: Callable[[str], None]
) -> Iterator[None]:
    """Note in `received` when each signal first came. A Ctrl-C `pause` seconds later interrupts."""
    process = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != process:  # a forked worker, which its parent will end
            return
        now = time.monotonic()
        if number == signal.SIGINT and number in received and now - received[number] >= pause:
            raise KeyboardInterrupt
        received.setdefault(number, now)
        notify(signal.Signals(number).name)

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def deferred(notify: Callable[[str], None]) -> Iterator[None]:
    """Pass the name of each signal to `notify`, in place of ending the process.

    Launchers repeat their signals, so only a second Ctrl-C after a pause interrupts at once. A
    signal that the block does not act on takes effect when the block ends.
    """
    received: dict[int, float] = {}
    with _recorded(
        [n for n in SIGNALS if signal.getsignal(n) != signal.SIG_IGN], received, 1, notify
    ):
        _deferring.append(os.getpid())
        try:
            yield
        finally:
            _deferring.pop()
    for number in received:
        leave(number)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block ends. A second one interrupts at once.

    Inside gRPC it can leave a channel's lock held, which then blocks other threads for good.
    Paddle's gradient hooks and numba turn it into other errors, and a destructor swallows it.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # an outer block, or the script, has taken charge of it
        return
    received: dict[int, float] = {}
    try:
        with _recorded([signal.SIGINT], received, 0, lambda name: None):
            yield
    finally:
        if received:
            raise KeyboardInterrupt


def leave(number: int) -> NoReturn:
    """End as the signal would have, but through the script's `finally` blocks."""
    # Another host's launcher may be quicker than ours. If our own SIGTERM then came while Python
    # shuts down, it would replace the exit code that says the run is saved.
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


# Launchers signal a whole process group, and a data worker that died of it would take the run down
# before it is saved. So a process forked within `deferred` takes SIGTERM only from its parent, or
# once that is gone. The signal is blocked, because Paddle's workers install a handler of their own.


def _before_fork() -> None:
    _forking.parent = os.getpid() if os.getpid() in _deferring else None
    if _forking.parent:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)


def _in_parent() -> None:
    if _forking.parent:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.parent:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_await_end, args=[_forking.parent], daemon=True).start()


def _await_end(parent: int) -> None:
    sender: signal.struct_siginfo | None = signal.sigwaitinfo(_TERM)
    while os.getppid() == parent and (sender is None or sender.si_pid != parent):
        sender = signal.sigtimedwait(_TERM, 0.2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
    signal.raise_signal(signal.SIGTERM)
    threading.Event().wait()  # should a handler let the process live, this thread takes the next


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
