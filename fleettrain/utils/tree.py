"""Nested dicts, lists and tuples of arrays: walking them, and encoding them without pickle."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

Arrays = dict[str, np.ndarray]


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree`, along with the matching leaves of `others`."""
    if type(tree) is np.ndarray:  # the usual leaf; testing for a Mapping is slow
        return function(tree, *others)
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(function, *item) for item in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        return {k: map_leaves(function, v, *(o[k] for o in others)) for k, v in tree.items()}
    return function(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    """Each leaf of `tree`, in order."""
    if isinstance(tree, (tuple, list)):
        for item in tree:
            yield from leaves(item)
    elif isinstance(tree, Mapping):
        yield from leaves(list(tree.values()))
    else:
        yield tree


def split(tree: Any) -> tuple[Any, Arrays]:
    """Separate `tree` into a JSON value and its arrays, which are named by their paths."""
    arrays: Arrays = {}
    return _encode(tree, "", arrays), arrays


def _encode(node: Any, path: str, arrays: Arrays) -> Any:
    if isinstance(node, np.ndarray):
        name = path if path not in arrays else f"{path}#{len(arrays)}"
        # safetensors writes the buffer as it lies, whatever the strides say.
        arrays[name] = np.asarray(node, order="C")
        return {"$array": name}
    if isinstance(node, np.generic):
        return node.item()
    if node is None or isinstance(node, (str, int, float)):
        return node
    if isinstance(node, (list, tuple)):
        items = [_encode(item, f"{path}/{i}", arrays) for i, item in enumerate(node)]
        return items if isinstance(node, list) else {"$tuple": items}
    if isinstance(node, Mapping):
        values = {k: _encode(v, f"{path}/{k}".lstrip("/"), arrays) for k, v in node.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in node):
            return values
        return {"$items": [[_encode(key, path, arrays), value] for key, value in values.items()]}
    raise TypeError(
        f"cannot store the {type(node).__name__} at {path!r}: use numbers, strings, "
        "numpy arrays, and lists, tuples or dicts of them"
    )


def join(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Undo `split`."""
    if isinstance(node, list):
        return [join(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "$array" in node:
        return arrays[node["$array"]]
    if "$tuple" in node:
        return tuple(join(node["$tuple"], arrays))
    if "$items" in node:
        return dict(join(node["$items"], arrays))
    return {key: join(item, arrays) for key, item in node.items()}


def pack(tree: Any) -> bytes:
    """Encode `tree` as one safetensors message."""
    structure, arrays = split({"tree": tree})
    arrays["json"] = np.frombuffer(json.dumps(structure).encode(), np.uint8)
    return safetensors.numpy.save(arrays)


def unpack(message: bytes) -> Any:
    """Undo `pack`."""
    arrays = safetensors.numpy.load(message)
    return join(json.loads(arrays["json"].tobytes()), arrays)["tree"]
