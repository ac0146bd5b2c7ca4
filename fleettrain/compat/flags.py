"""Paddle's flags, without the cost of its own accessors."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

_VALUES = paddle.base.framework._global_flags()


def has_flag(name: str) -> bool:
    """Whether this build of Paddle knows the flag."""
    return name in _VALUES


def flag_is_on(name: str) -> bool:
    return has_flag(name) and bool(_VALUES[name])


@contextmanager
def flag_on(name: str) -> Iterator[None]:
    before, _VALUES[name] = _VALUES[name], True
    try:
        yield
    finally:
        _VALUES[name] = before


def quicken_get_flags() -> None:
    """Let `paddle.get_flags` ask only once whether a name is a flag. Values stay live.

    Paddle 3 calls it in every linear layer and convolution. Between large operations, with a cold
    cache, that question takes tens of microseconds.
    """
    original = paddle.get_flags
    known: set[str] = set()

    @functools.wraps(original)
    def get_flags(flags: Any) -> dict[str, Any]:
        if isinstance(flags, str) and flags in known:
            return {flags: _VALUES[flags]}
        if isinstance(flags, list) and known.issuperset(flags):
            return {name: _VALUES[name] for name in flags}
        found = original(flags)
        known.update(found)
        return found

    paddle.get_flags = get_flags
