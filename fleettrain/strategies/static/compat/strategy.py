"""Reading and copying a `fleet.DistributedStrategy`, which cannot say what was set in it."""

import copy
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import paddle


def options_set(strategy: Any) -> set[str]:
    """The fields in which a `DistributedStrategy` differs from a new one."""
    if strategy is None:
        return set()
    own, plain = strategy.strategy, copy_of_strategy(None).strategy
    names = {field.name for field in own.DESCRIPTOR.fields}
    changed = {name for name in names if getattr(own, name) != getattr(plain, name)}
    # The settings of an option count only through its switch, but that of a_sync starts out on.
    return changed - {f"{name}_configs" for name in names - {"a_sync"}}


def copy_of_strategy(strategy: Any) -> Any:
    with quiet():
        return (
            copy.deepcopy(strategy) if strategy else paddle.distributed.fleet.DistributedStrategy()
        )


@contextmanager
def quiet() -> Iterator[None]:
    """Fleet prints its internals, and logs each new strategy."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
