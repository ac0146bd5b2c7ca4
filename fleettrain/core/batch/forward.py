"""What a model's `forward` takes."""

import dis
import inspect
import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import paddle

_P = inspect.Parameter
_DICT_METHODS = ("get", "items", "keys", "pop", "values")


class Forward:
    """The arguments of a model's `forward`.

    Attributes:
        names: the arguments that have a name, in order.
        positional: those that can be given by position.
        required: those without a default.
        capacity: how many fields of a tuple it can take. A flag, such as `training=False`, is none.
        keys_read: the constant keys that its code looks up in its first argument.
        reads_no_more: whether it does nothing else with that argument.
        takes_dict: whether its code or its annotation treats that argument as a dict.
    """

    def __init__(self, model: paddle.nn.Layer) -> None:
        function = getattr(model.forward, "dygraph_function", model.forward)  # under to_static
        self.exists = getattr(function, "__func__", None) is not paddle.nn.Layer.forward
        every = inspect.signature(function).parameters.values()
        named = [a for a in every if a.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)]
        positional = [a for a in named if a.kind != _P.KEYWORD_ONLY]
        self.names = [a.name for a in named]
        self.positional = [a.name for a in positional]
        self.positional_only = [a.name for a in named if a.kind == _P.POSITIONAL_ONLY]
        self.required = [a.name for a in named if a.default is a.empty]
        self.any_args = any(a.kind == _P.VAR_POSITIONAL for a in every)
        self.any_keys = any(a.kind == _P.VAR_KEYWORD for a in every)
        fields = list(takewhile(lambda a: not isinstance(a.default, (bool, str)), positional))
        self.capacity = math.inf if self.any_args and fields == positional else len(fields)
        uses = list(_uses(function, named[0].name)) if named else []
        self.keys_read = {key for key, _ in uses if key}
        self.reads_no_more = bool(uses) and all(key for key, _ in uses)
        self.takes_dict = any(needs for _, needs in uses) or any(map(_is_dict, named[:1]))
        plain = (a.replace(annotation=a.empty) for a in every)
        self._text = f"{type(model).__name__}.forward({', '.join(map(str, plain))})"

    def __str__(self) -> str:
        return self._text


def _is_dict(argument: inspect.Parameter) -> bool:
    annotation = getattr(argument.annotation, "__name__", str(argument.annotation))
    return annotation.lower().removeprefix("typing.").startswith(("dict", "mapping"))


def _uses(function: Callable[..., Any], name: str) -> Iterator[tuple[str | None, bool]]:
    """For each use of the argument `name`: the constant key that it reads, and if it needs a dict.

    This reads the bytecode, because a prompt keeps no source.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    steps = list(dis.get_instructions(code)) if code else []
    for index, load in enumerate(steps):
        loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        if name not in loaded or load.opcode not in (*dis.haslocal, *dis.hasfree):
            continue
        first, second = [*steps[index + 1 : index + 3], load, load][:2]
        if "LOAD" not in load.opname or loaded[-1] != name:
            yield None, False
        elif _text(first) and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
            yield _text(first), True
        elif first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval in _DICT_METHODS:
            yield _text(second), True
        else:
            yield None, first.opname == "DICT_MERGE"  # **name


def _text(step: dis.Instruction) -> str | None:
    return step.argval if step.opname == "LOAD_CONST" and isinstance(step.argval, str) else None
