"""Writing an inference model."""

import os
import tempfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import paddle

from fleettrain.compat import jit
from fleettrain.core.objective import Objective
from fleettrain.core.roles import Roles
from fleettrain.core.seen import type_name
from fleettrain.core.state import State
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.export import files
from fleettrain.export.signature import input_specs, named_leaves
from fleettrain.sparse.training.detect import TableLayer
from fleettrain.utils import tree
from fleettrain.utils.version import __version__

FORMAT = 1


def _entry(name: str, tensor: Any) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in tensor.shape]
    return {"name": name, "dtype": type_name(tensor.dtype), "shape": shape}


def _has_tables(model: paddle.nn.Layer) -> bool:
    return any(isinstance(layer, TableLayer) for layer in model.sublayers(include_self=True))


def export(
    state: State,
    objective: Objective,
    path: str | os.PathLike[str],
    *,
    input_spec: Any = None,
    vocabulary: dict[str, Any] | None = None,
) -> None:
    """Write the files whose names start with `path`, or `path` itself if it ends in .onnx.

    The class names in the training data's `vocabulary` go into the YAML file.
    """
    location = os.fspath(path)
    if "://" in location:
        raise ConfigError("export writes to a local path. Copy the files to their store afterwards")
    folder, name = os.path.split(os.path.expanduser(location))
    roles, inputs = input_specs(state.group, objective.fields, input_spec)
    classes = (vocabulary or {}).get("classes")
    extra = {"classes": {str(k): int(number) for k, number in classes.items()}} if classes else {}
    state.on_main(
        lambda: _write(objective.model, roles, inputs, Path(folder), name or "model", extra)
    )


def _write(
    model: paddle.nn.Layer,
    roles: Roles,
    inputs: Any,
    folder: Path,
    name: str,
    extra: dict[str, Any],
) -> None:
    stem = name.removesuffix(".onnx")
    as_onnx = stem != name
    if as_onnx and _has_tables(model):
        raise ConfigError("ONNX cannot look up a SparseEmbedding's ids. Leave .onnx off the path")
    if as_onnx and not find_spec("paddle2onnx"):
        raise ConfigError("export to ONNX needs paddle2onnx: install the extra `onnx`")
    possible = [stem + suffix for suffix in ([".onnx"] if as_onnx else jit.SUFFIXES)]
    try:
        files.check_free(folder, name, possible)  # before the slow part
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier export stays as it is until this one is whole.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            prefix = os.path.join(scratch, "model")
            signature = _trace(model, roles, inputs, prefix)
            if as_onnx:
                jit.to_onnx(prefix)
            suffixes = [".onnx"] if as_onnx else jit.suffixes(prefix)
            manifest = {
                "format": FORMAT,
                "fleettrain": __version__,
                "paddle": paddle.__version__,
                "files": [stem + suffix for suffix in suffixes],
                **signature,
                **extra,
            }
            written = {stem + suffix: Path(prefix + suffix) for suffix in suffixes}
            files.publish(folder, name, possible, written, manifest)
    except OSError as error:
        raise CheckpointError(f"cannot export to {folder / name}: {error}") from error


def _trace(model: paddle.nn.Layer, roles: Roles, inputs: Any, prefix: str) -> dict[str, Any]:
    """Save the model as a static graph, and describe its inputs and outputs."""
    specs = [spec for spec in tree.leaves(inputs) if spec is not None]
    outputs: list[dict[str, Any]] = []

    def run(traced: Any, tensors: list[Any]) -> list[Any]:
        remaining = iter(tensors)
        batch = tree.map_leaves(lambda spec: spec and next(remaining), inputs)
        args, kwargs = roles.arguments(batch)
        output = traced(*args, **kwargs)
        leaves = named_leaves(output, "" if isinstance(output, dict) else "output")
        found = [(name, leaf) for name, leaf in leaves if hasattr(leaf, "stop_gradient")]
        if not found:
            raise ValueError("forward returns no tensor")
        outputs[:] = [_entry(name, tensor) for name, tensor in found]
        return [tensor for _, tensor in found]

    tables: Any = nullcontext()
    if _has_tables(model):
        from fleettrain.export.frozen_tables import frozen_tables

        tables = frozen_tables(model)
    entries = [_entry(spec.name, spec) for spec in specs]
    with tables:
        try:
            jit.save(model, run, specs, prefix)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            taken = ", ".join("{name}: {dtype} {shape}".format(**entry) for entry in entries)
            raise ConfigError(
                f"{type(model).__name__} cannot be made a static graph that takes {taken}. Its "
                "forward must compute with Paddle's operations, on tensors that are parameters or "
                "registered buffers. If it needs a fixed size, give that in input_spec=. "
                f"Paddle said: {type(error).__name__}: {error}"
            ) from error
    return {"inputs": entries, "outputs": outputs}
