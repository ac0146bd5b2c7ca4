"""Moving a model's output, whatever it holds, to the host and between ranks."""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy
from fleettrain.core.ragged import Ragged
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError
from fleettrain.utils import tree


def on_host(output: Any) -> Any:
    """`output` with arrays for its tensors, and dicts for its dataclasses."""

    def moved(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf):
            return on_host({f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)})
        return to_numpy(leaf) if isinstance(leaf, paddle.Tensor) else leaf

    return tree.map_leaves(moved, output)


def take_rows(node: Any, rows: int, chosen: list[int]) -> Any:
    """The `chosen` rows of inputs that have `rows` rows."""
    if isinstance(node, Ragged):
        sizes = to_numpy(node.lengths).reshape(rows, -1).sum(1)
        pieces = np.split(to_numpy(node.ids), sizes.cumsum()[:-1])
        ids = paddle.to_tensor(np.concatenate([pieces[row] for row in chosen]))
        return Ragged(ids, take_rows(node.lengths, rows, chosen))
    if isinstance(node, Mapping):
        return {key: take_rows(item, rows, chosen) for key, item in node.items()}
    if isinstance(node, (tuple, list)):
        batched = all(_has_rows(leaf, rows) for leaf in tree.leaves(node))
        if isinstance(node, list) and len(node) == rows and not batched:
            return [node[row] for row in chosen]
        items = [take_rows(item, rows, chosen) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if not _has_rows(node, rows):
        return node
    return (
        node[chosen] if isinstance(node, np.ndarray) else paddle.to_tensor(to_numpy(node)[chosen])
    )


def _has_rows(leaf: Any, rows: int) -> bool:
    return list(getattr(leaf, "shape", ()))[:1] == [rows]


def gather(group: Group, value: Any) -> list[Any]:
    """Every rank's `value`, with the named tuples, text and bytes that `Group` cannot carry."""
    if group.size == 1:
        return [value]
    classes: dict[tuple[str, ...], Any] = {("Ragged", *Ragged._fields): Ragged}
    ranks = group.gather(_encode(value, classes))
    return [_decode(node, classes) for node in ranks]


def _encode(node: Any, classes: dict[tuple[str, ...], Any]) -> Any:
    """Plain values and numeric arrays as they are, and all else as (kind, contents, ...)."""
    if isinstance(node, (np.ndarray, np.generic)):
        if node.dtype.kind in "biufc":
            return node if isinstance(node, np.ndarray) else ("scalar", np.asarray(node))
        if node.dtype.kind in "mM":
            return "time", np.asarray(node).astype("int64"), node.dtype.str
        if isinstance(node, np.ndarray):
            return "array", _encode(node.ravel().tolist(), classes), node.dtype.str, node.shape
    if node is None or isinstance(node, (str, int, float)):
        return node
    if isinstance(node, bytes):
        return "bytes", node.hex()
    if isinstance(node, PurePath):
        return "path", str(node)
    if isinstance(node, Mapping):
        return "dict", _encode(list(node.items()), classes)
    if not isinstance(node, (tuple, list)):
        raise DataError(
            f"predict cannot send a {type(node).__name__} to the other ranks. Let forward return "
            "tensors, numbers and strings, or lists, tuples and dicts of them"
        )
    items = [_encode(item, classes) for item in node]
    if not (names := getattr(node, "_fields", None)):
        return items if isinstance(node, list) else ("tuple", items)
    name = (type(node).__name__, *names)
    classes[name] = type(node)
    return "named", items, name


def _decode(node: Any, classes: dict[tuple[str, ...], Any]) -> Any:
    if isinstance(node, list):
        return [_decode(item, classes) for item in node]
    if not isinstance(node, tuple):
        return node
    kind, contents = node[0], _decode(node[1], classes)
    if kind == "named":
        if node[2] not in classes:  # on a rank that has had no rows
            classes[node[2]] = namedtuple(node[2][0], node[2][1:])
        return classes[node[2]](*contents)
    if kind == "array":
        return np.fromiter(contents, node[2], len(contents)).reshape(node[3])
    if kind in ("scalar", "time"):
        return (contents.astype(node[2]) if kind == "time" else contents)[()]
    makers: dict[str, Any] = {"bytes": bytes.fromhex, "path": Path, "dict": dict, "tuple": tuple}
    return makers[kind](contents)
