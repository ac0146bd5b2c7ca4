"""Saving a static graph, and turning it into ONNX."""

import copy
import os
import re
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.jit.dy2static import convert_call_func, program_translator

from fleettrain.errors import ConfigError
from fleettrain.utils.patching import patched

#: From the model and a list of input tensors to a list of output tensors.
Run = Callable[[Any, list[Any]], list[Any]]

# Paddle 3 writes the graph as .json, and 2.6 as .pdmodel. A model without weights has only that.
SUFFIXES = (".json", ".pdmodel", ".pdiparams", ".pdiparams.info")
_CONTAINERS = (dict, list, set)
_OWNERS: dict[int, type] = {}
# Given a file to write, paddle2onnx 2 also folds constants, and runs pip to be able to.
_TO_ONNX = """
import pathlib, sys, paddle2onnx
model = paddle2onnx.export(sys.argv[1], sys.argv[2], opset_version=13, verbose=False)
pathlib.Path(sys.argv[3]).write_bytes(model)
"""


class _Holder(paddle.nn.Layer):
    def __init__(self, model: paddle.nn.Layer, run: Run) -> None:
        super().__init__()
        self.model, self.run = model, run

    @paddle.jit.not_to_static
    def forward(self, tensors: list[Any]) -> list[Any]:
        outputs = self.run(convert_call_func.convert_call(self.model), tensors)
        # Copies, or an output that is also an input, or is returned twice, loses its place.
        return [paddle.assign(output) for output in outputs]


def save(model: paddle.nn.Layer, run: Run, specs: list[Any], prefix: str) -> None:
    """Save the graph of `run(model, tensors)`, and leave the model as it was."""
    # Paddle's own operations cause this, and a script can do nothing about it.
    warnings.filterwarnings("ignore", "Tensor do not have 'place' interface")
    with _attributes_kept(model), _rebinding(), working_super(), _shortcuts(), _unscoped(model):
        # Pruning refuses an input that no output depends on. The predictor prunes for itself.
        paddle.jit.save(_Holder(model, run), prefix, [specs], skip_prune_program=True)


@contextmanager
def _unscoped(model: paddle.nn.Layer) -> Iterator[None]:
    """Paddle 2.6 never frees the scope through which it saves, nor the weights in it."""
    names = [tensor.name for tensor in (*model.parameters(), *model.buffers())]
    new_scope, scopes = paddle.base.core.Scope, []

    def recorded() -> Any:
        scopes.append(new_scope())
        return scopes[-1]

    try:
        with patched(paddle.base.core, "Scope", recorded):
            yield
    finally:
        for scope in scopes:
            scope.erase(names)


def release(layer: paddle.nn.Layer) -> None:
    """Free the memory of the layer's buffers, which Paddle's caches of traced graphs may hold."""
    for buffer in layer.buffers():
        buffer.value().get_tensor()._clear()


@contextmanager
def _shortcuts() -> Iterator[None]:
    """Leave out what takes most of the time of tracing, and does not change what is computed.

    Paddle stores the Python stack in each operation, and searches all of numpy to be sure that a
    layer is not part of it.
    """
    plain = convert_call_func.is_unsupported

    def is_unsupported(function: Any) -> bool:
        if not isinstance(getattr(function, "__self__", function), paddle.nn.Layer):
            return plain(function)
        with patched(convert_call_func, "BUILTIN_LIKELY_MODULES", []):
            return plain(function)

    with (
        patched(convert_call_func, "is_unsupported", is_unsupported),
        patched(traceback, "extract_stack", lambda *_, **__: traceback.StackSummary()),
    ):
        yield


@contextmanager
def working_super() -> Iterator[None]:
    """Spell out `super()` in the methods that `to_static` rewrites inside the block.

    Left alone, it fails on Paddle 2.6. Paddle 3 starts from the object's class, not the method's,
    and so may silently call the wrong method.
    """
    source_of = program_translator.func_to_source_code

    def spelled_out(function: Any, *args: Any, **kwargs: Any) -> str:
        source, code = source_of(function, *args, **kwargs), getattr(function, "__code__", None)
        if code is None or "__class__" not in code.co_freevars or not code.co_argcount:
            return source
        owner = function.__closure__[code.co_freevars.index("__class__")].cell_contents
        _OWNERS[id(owner)] = owner  # the rewritten method loses its closure on Paddle 2.6
        found = f"__import__('fleettrain').compat.jit._OWNERS[{id(owner)}]"
        return re.sub(r"(?<![\w.])super\(\)", f"super({found}, {code.co_varnames[0]})", source)

    with patched(program_translator, "func_to_source_code", spelled_out):
        yield


@contextmanager
def _rebinding() -> Iterator[None]:
    """Let `self.x = tensor` in a traced `forward` mean what it means in Python.

    Paddle makes such an attribute a buffer, and the graph would hold its value from the last batch.
    """
    plain = paddle.nn.Layer.__setattr__

    def set_attribute(layer: paddle.nn.Layer, name: str, value: Any) -> None:
        if name in vars(layer).get("_buffers", ()):
            vars(layer)[name] = value
        else:
            plain(layer, name, value)

    with patched(paddle.nn.Layer, "__setattr__", set_attribute):
        yield


@contextmanager
def _attributes_kept(model: paddle.nn.Layer) -> Iterator[None]:
    """Undo what the block sets on the model's layers.

    `jit.save` leaves a rewritten `forward` on each, and a `forward` that sets an attribute would
    leave a piece of the static graph there.
    """
    before = [(vars(layer), dict(vars(layer))) for layer in model.sublayers(include_self=True)]
    for attributes, kept in before:
        attributes.update({k: copy.copy(v) for k, v in kept.items() if isinstance(v, _CONTAINERS)})
    try:
        yield
    finally:
        for attributes, kept in before:
            attributes.clear()
            attributes.update(kept)


def suffixes(prefix: str) -> list[str]:
    """The endings of the files that `save` wrote, the graph's first."""
    return [suffix for suffix in SUFFIXES if os.path.exists(prefix + suffix)]


def to_onnx(prefix: str) -> None:
    """Turn what `save` wrote into `prefix`.onnx.

    paddle2onnx aborts its process at an operation that it lacks, so it gets one of its own.
    """
    prefix = os.path.abspath(prefix)
    files = [prefix + suffix for suffix in (suffixes(prefix)[0], ".pdiparams", ".onnx")]
    done = subprocess.run(
        [sys.executable, "-c", _TO_ONNX, *files],
        cwd=os.path.dirname(prefix),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        said = done.stdout.partition("\n-----")[0].strip()[-1000:]  # without the C++ traceback
        raise ConfigError(
            "paddle2onnx cannot convert this model. Replace the operation that it names, or leave "
            f".onnx off the path. It said:\n{said}"
        )
