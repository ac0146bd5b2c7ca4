"""What a script's dataset can reach, and so could change or use up when it is read."""

import dis
import io
import os
import queue
import random
import socket
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from multiprocessing import connection, queues
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from paddle.io import Dataset

_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 6, 64, 2000
_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_SOURCES = (
    *(Iterator, io.IOBase, socket.socket, deque, queue.Queue, queue.SimpleQueue),
    *(queues.Queue, queues.SimpleQueue, connection.Connection),
)
# Names in code that opens a connection, or takes its rows away from where they were.
_TAKING = {
    *("stdin", "socket", "connect", "Popen", "subscribe", "KafkaConsumer", "recv", "poll"),
    *("pop", "popleft", "lpop", "rpop", "blpop", "brpop", "remove", "unlink", "rename"),
}


def _in_script(value: Any) -> bool:
    """Whether `value` is a function of the script's own, and not of a library."""
    return isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES)


def _names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _class_members(value: Any) -> list[Any]:
    """The methods and class attributes that the script has given to `value`."""
    kinds = [
        k for k in type(value).__mro__ if not k.__module__.startswith(("fleettrain.", "paddle."))
    ]
    kinds = [
        k for k in kinds if isinstance(value, Dataset) or any(map(_in_script, vars(k).values()))
    ]
    return [member for kind in kinds for member in vars(kind).values()]


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _MAX_ITEMS else []
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if _in_script(value):
        found = [value.__globals__.get(name) for name in _names(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                found.append(cell.cell_contents)
        return [*found, *(value.__defaults__ or ())]
    if isinstance(value, ModuleType | type | FunctionType) or type(value).__module__ == "logging":
        return []
    return [*getattr(value, "__dict__", {}).values(), *_class_members(value)]


def reachable(root: Any) -> list[Any]:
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
    return any(map(_is_used_up, reachable(source)))


def _is_used_up(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):  # a named pipe, or a device
        return os.path.exists(value) and not (os.path.isfile(value) or os.path.isdir(value))
    if _in_script(value):
        code = value.__code__
        # A `global` or `nonlocal` variable may be its place in the rows.
        counts = any(
            step.opname == "STORE_GLOBAL"
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
            for step in dis.get_instructions(code)
        )
        return counts or not _TAKING.isdisjoint(_names(code))
    return isinstance(value, _SOURCES)


def generators(source: Any) -> list[Any]:
    """The random generators of `source`'s own."""
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [value for value in reachable(source) if type(value) in kinds]


def next_draws(source: Any) -> list[float]:
    """What each generator of `source`'s own would draw next."""
    return [deepcopy(generator).random() for generator in generators(source)]


def reseed(source: Any, seed: int) -> None:
    for generator in generators(source):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


def restorer(source: Any) -> Callable[[], None]:
    """A function that puts the generators and attributes of `source` back as now."""
    undo: list[Callable[[], Any]] = []
    for value in reachable(source):
        if type(value) is np.random.Generator:
            undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is np.random.RandomState:
            undo.append(partial(value.set_state, value.get_state()))
        elif type(value) is random.Random:
            undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(getattr(value, "__dict__", None), dict) and _class_members(value):
            held = [v for v in vars(value).values() if type(v) in (list, dict, set)]
            undo += [partial(_refill, each, copy(each)) for each in (vars(value), *held)]

    def restore() -> None:
        for step in undo:
            step()

    return restore


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    container.update(contents)
    for key in set(container).difference(contents):
        container.pop(key) if isinstance(container, dict) else container.remove(key)
