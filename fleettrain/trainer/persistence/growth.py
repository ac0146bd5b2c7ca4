"""Fitting a checkpoint to a model that has gained slots, numeric columns, tables or layers."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from paddle import nn

from fleettrain.compat.tensors import to_numpy
from fleettrain.core.weights import listed
from fleettrain.sparse.training.detect import TableLayer, sparse_layers
from fleettrain.trainer.run import Run


def grown(run: Run, tree: Any, parts: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """On the main rank: the snapshot as the model would have saved it, had it been as it is now.

    Only gains are made up for. A snapshot with anything that the model has no place for is
    returned as it is, and loading it names the difference.
    """
    model, saved = run.state.model, tree["model"]
    own = model.state_dict()
    added = [name for name in own if name not in saved]
    wider = [name for name in saved if name in own and saved[name].shape != (*own[name].shape,)]
    if not (added or wider) or not saved.keys() <= own.keys():
        return tree, parts
    before, grow = _columns(tree.get("vocabulary", {})), getattr(model, "grow", None)
    if wider and not (before and grow):
        return tree, parts

    def widen(name: str, array: np.ndarray) -> np.ndarray:
        return grow(name, array, *before) if array.shape == saved[name].shape else array  # type: ignore[misc]

    if any(widen(name, saved[name]).shape != (*own[name].shape,) for name in wider):
        return tree, parts
    tree = _under(wider, widen, tree)
    for key in {"model", "training_model"} & tree.keys():
        tree[key] = {**tree[key], **{name: to_numpy(own[name]) for name in added}}
    tree.pop("fields", None)  # the inputs have other shapes now
    changes = [f"{name} is wider" for name in wider] + [f"{name} is new" for name in added]
    run.say(f"the model has grown, and keeps all that was learned: {listed(changes, '; ', 8)}")
    return tree, _with_new_tables(model, added, iter(parts))


def _columns(vocabulary: Mapping[str, Any]) -> tuple[int, int] | None:
    """The numbers of slots and of dense features, if a reader has checked them by name."""
    inputs = vocabulary.get("inputs", {})
    if inputs.get("format") == "table":
        return len(inputs["categorical"]) + len(inputs["lists"]), len(inputs["numeric"])
    if inputs.get("format") == "slots":
        return len(inputs["slots"]), sum(width for _, width in inputs["dense"])
    return None


def _under(
    names: list[str], change: Callable[[str, np.ndarray], np.ndarray], node: Any, name: str = ""
) -> Any:
    """Change the arrays kept under the weights' `names`: optimizer state and averages too."""
    if isinstance(node, dict):
        return {k: _under(names, change, v, k if k in names else name) for k, v in node.items()}
    if isinstance(node, list):
        return [_under(names, change, item, name) for item in node]
    return change(name, node) if name and isinstance(node, np.ndarray) else node


def _with_new_tables(model: nn.Layer, added: list[str], parts: Iterator[Any]) -> Iterator[Any]:
    layers = sparse_layers(model).items()
    new = [n for n, layer in layers if isinstance(layer, TableLayer) and f"{n}.handle" in added]
    if not new:
        return parts
    first: Any = next(parts, {"tables": {}})
    return itertools.chain([{**first, "tables": {**first["tables"], **dict.fromkeys(new)}}], parts)
