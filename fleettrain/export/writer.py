"""Writing an inference model."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from fleettrain.compat import jit
from fleettrain.compat.tensors import view
from fleettrain.core.batch.roles import Roles
from fleettrain.core.batch.seen import type_name
from fleettrain.core.objective import Objective
from fleettrain.core.state import State
from fleettrain.data.probing import named_fields
from fleettrain.errors import ConfigError
from fleettrain.export import increments
from fleettrain.export.files import FORMAT, WEIGHTS, Files, checksum
from fleettrain.export.signature import input_specs, named_leaves, raw_fields
from fleettrain.sparse.training.detect import TableLayer
from fleettrain.storage.folder import Location
from fleettrain.utils import tree
from fleettrain.utils.log import say
from fleettrain.utils.version import __version__


def _entry(name: str, tensor: Any) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in tensor.shape]
    return {"name": name, "dtype": type_name(tensor.dtype), "shape": shape}


def _tables(model: paddle.nn.Layer) -> dict[str, TableLayer]:
    layers = model.named_sublayers(include_self=True)
    return {name: layer for name, layer in layers if isinstance(layer, TableLayer)}


def export(
    state: State,
    objective: Objective,
    path: Location,
    input_spec: Any = None,
    vocabulary: dict[str, Any] | None = None,
    since: Location | None = None,
    outdated: bool = False,
) -> None:
    """Write the files whose names start with `path`, or `path` itself if it ends in .onnx.

    Args:
        vocabulary: of the training data. Its class names and how it makes inputs are recorded.
        since: the export to which this one is an increment.
        outdated: the last `fit` repeated an earlier day, so an export at `path` stays as it is.
    """
    model, vocabulary = objective.model, vocabulary or {}
    if outdated and state.group.broadcast(state.on_main(lambda: Files(path).exist())):
        if state.is_main:
            say(f"leaving the export {Files(path)} as it is, since this data was learned earlier")
        return
    if input_spec is None and callable(own := getattr(model, "input_spec", None)):
        input_spec = own()
    roles, inputs = input_specs(state.group, objective.fields, input_spec)
    extra: dict[str, Any] = {}
    if classes := vocabulary.get("classes"):
        extra["classes"] = {str(name): int(number) for name, number in classes.items()}
    texts = dict(vocabulary.get("texts", {}))
    tokenizer = texts.pop("tokenizer", None)
    if reader := vocabulary.get("inputs") or vocabulary.get("pictures") or texts:
        fields = raw_fields(inputs, objective.fields.forward.positional, reader)
        extra["raw"] = {"reader": reader, "fields": fields}
    if frames := vocabulary.get("frames"):
        specs = {name: spec for name, spec in named_fields(inputs) if spec}
        extra["columns"] = {specs[name].name: frames[name] for name in specs if name in frames}
    state.on_main(lambda: _write(model, roles, inputs, Files(path), since, extra, tokenizer))


def _write(
    model: paddle.nn.Layer,
    roles: Roles,
    inputs: Any,
    target: Files,
    since: Location | None,
    extra: dict[str, Any],
    tokenizer: np.ndarray | None,
) -> None:
    as_onnx = target.stem != target.name
    if as_onnx and _tables(model):
        raise ConfigError("ONNX cannot look up a SparseEmbedding's ids. Leave .onnx off the path")
    if as_onnx and since is not None:
        raise ConfigError("an ONNX file cannot be an increment. Leave since= out")
    if as_onnx and not find_spec("paddle2onnx"):
        raise ConfigError("export to ONNX needs paddle2onnx: install the extra `onnx`")
    chain = None if since is None else increments.chain_of(Files(since))
    with target.scratch() as scratch:
        prefix = str(scratch / "model")
        versions = {"format": FORMAT, "fleettrain": __version__, "paddle": paddle.__version__}
        with _frozen(model):
            manifest = {**versions, "files": [], **_trace(model, roles, inputs, prefix), **extra}
            manifest |= {} if as_onnx else _contents(model, Path(prefix + WEIGHTS))
        if as_onnx:
            jit.to_onnx(prefix)
        suffixes = [".onnx"] if as_onnx else jit.suffixes(prefix)
        if tokenizer is not None:
            suffixes = [*suffixes, target.tokenizer_suffix]
            tokenizer.tofile(prefix + target.tokenizer_suffix)
        written = {suffix: Path(prefix + suffix) for suffix in suffixes}
        if chain:
            increments.write(target, chain, written, manifest, scratch)
        else:
            target.publish(written, manifest)


def _frozen(model: paddle.nn.Layer) -> AbstractContextManager[None]:
    if not _tables(model):
        return nullcontext()
    from fleettrain.export.frozen_tables import frozen_tables

    return frozen_tables(model)


def _contents(model: paddle.nn.Layer, weights: Path) -> dict[str, Any]:
    """What an increment needs of the export that it follows. The tables are frozen."""
    tables = {
        name: increments.ExportedRows(
            view(layer.frozen_table.keys), view(layer.frozen_table.weights)
        )
        for name, layer in _tables(model).items()
    }
    # Not from the files, whose generated names differ between processes with equal weights.
    arrays = (view(tensor) for _, tensor in sorted(model.state_dict().items()))
    return {
        "id": checksum(np.ascontiguousarray(array).reshape(-1).view("u1") for array in arrays),
        "tables": increments.locate(tables, weights) if tables else {},
    }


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

    entries = [_entry(spec.name, spec) for spec in specs]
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
