"""Reading a few rows of a script's own dataset, and leaving it as it was."""

import io
import queue
import random
import socket
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from multiprocessing import connection, queues
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from paddle.io import Dataset

from fleettrain.core import seeding
from fleettrain.data.digests import signature
from fleettrain.data.plan import Reader

PROBED_ROWS = 32
_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 6, 64, 2000
_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_SOURCES = (Iterator, io.IOBase, socket.socket, queue.Queue, queue.SimpleQueue, deque)
_SHARED_SOURCES = (queues.Queue, queues.SimpleQueue, connection.Connection)
_TAKING = {"stdin", "pop", "popleft", "recv", "poll", "consume", "remove", "unlink", "rename"}


def _in_script(value: Any) -> bool:
    """Whether `value` is a function of the script's own, and not of a library."""
    return isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES)


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _MAX_ITEMS else []
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if _in_script(value):
        found = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                found.append(cell.cell_contents)
        return [*found, *(value.__defaults__ or ())]
    if isinstance(value, ModuleType | type | FunctionType) or type(value).__module__ == "logging":
        return []
    found = list(getattr(value, "__dict__", {}).values())
    for kind in type(value).__mro__:
        if kind.__module__.partition(".")[0] not in ("builtins", "numpy", "paddle", "fleettrain"):
            found += vars(kind).values()
    return found


def _reachable(root: Any) -> list[Any]:
    """What `root` holds or its code names, nearest first and within limits."""
    found, level = {id(root): root}, [root]
    for _ in range(_MAX_DEPTH):
        members = {id(member): member for value in level for member in _members(value)}
        level = [member for key, member in members.items() if key not in found]
        level = level[: _MAX_OBJECTS - len(found)]
        found.update((id(member), member) for member in level)
    return list(found.values())


def one_shot(source: Any) -> bool:
    """Whether `source` says or shows that a row, once read, could be gone."""
    if (stated := getattr(source, "one_shot", None)) is not None:
        return bool(stated)
    return any(
        isinstance(value, _SOURCES + _SHARED_SOURCES)
        or (_in_script(value) and not _TAKING.isdisjoint(value.__code__.co_names))
        for value in _reachable(source)
    )


def attribute_restorer(source: Any) -> Callable[[], None]:
    """A function that puts back the attributes of `source` and its datasets, as they are now."""
    owners = [value for value in _reachable(source) if isinstance(value, Dataset | Reader)]
    held = [value for owner in owners for value in vars(owner).values()]
    containers = [*map(vars, owners), *(v for v in held if type(v) in (list, dict, set))]
    saved = [(container, copy(container)) for container in containers]

    def restore() -> None:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    return restore


@contextmanager
def _reseeded(source: Any, seed: int) -> Iterator[None]:
    """Seed the global generators and those that `source` holds, and then put them back."""
    undo: list[Callable[[], None]] = []
    with seeding.generators_kept():
        for value in _reachable(source):
            if isinstance(value, np.random.Generator):
                bits = value.bit_generator
                undo.append(partial(setattr, bits, "state", bits.state))
                bits.state = type(bits)(seed).state
            elif isinstance(value, np.random.RandomState):
                undo.append(partial(value.set_state, value.get_state()))
                value.seed(seed)
            elif type(value) is random.Random:
                undo.append(partial(value.setstate, value.getstate()))
                value.seed(seed)
        seeding.seed_all(seeding.ROW, seed)
        try:
            yield
        finally:
            for step in reversed(undo):
                step()


def named_fields(row: Any, name: str = "field ") -> Iterator[tuple[str, Any]]:
    """The fields of a row or a batch, with names such as "field 0" and "field 1.user"."""
    prefix = name if name == "field " else f"{name}."
    if isinstance(row, Mapping):
        for key, item in row.items():
            yield from named_fields(item, f"{prefix}{key}")
    elif isinstance(row, tuple) or (isinstance(row, list) and name == "field "):
        for place, item in enumerate(row):
            yield from named_fields(item, f"{prefix}{place}")
    else:
        yield "field 0" if name == "field " else name, row


def steady_fields(source: Any, read: Callable[[], list[Any]]) -> dict[str, Any]:
    """A signature for each field of the rows that `read` gives. None for one that is random.

    The rows are read twice under different seeds, which tells augmentation from data.
    """
    readings, restore = [], attribute_restorer(source)
    try:
        for seed in (0, 1):
            fields = defaultdict(list)
            with _reseeded(source, seed):
                for row in read():
                    for name, value in named_fields(row):
                        fields[name].append(value)
                readings.append({name: signature(values) for name, values in fields.items()})
    except Exception:  # the run meets it again when it reaches that row, and reports it there
        return {}
    finally:
        restore()
    first, second = readings
    return {name: value if value == second.get(name) else None for name, value in first.items()}
