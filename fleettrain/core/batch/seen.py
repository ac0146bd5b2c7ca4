"""What the model's inputs have looked like, for export."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

from paddle.static import InputSpec

from fleettrain.core.ragged import Ragged
from fleettrain.utils import tree

# What Paddle 3 prints for types that its functions know by another name.
_TYPES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
_REMEMBERED = 4096
_UNLIKE = object()  # inputs of two structures


class SeenInputs:
    """The structure and types of the latest inputs, and the sizes that never changed in them."""

    def __init__(self) -> None:
        self._form: Any = None
        self._known: set[Any] = set()  # batches that have nothing to add to it

    def add(self, inputs: Any) -> None:
        """Take note of the inputs of one batch, a tuple or a dict."""
        leaves = tree.leaves(inputs)
        key = (
            *[(x.dtype, *x.shape[1:]) for x in leaves if hasattr(x, "stop_gradient")],
            len(inputs),
        )
        key += tuple(inputs) if isinstance(inputs, dict) else ()
        if key not in self._known:
            form = _encode(inputs)
            merged = _merged(self._form, form)
            if merged is _UNLIKE or len(self._known) > _REMEMBERED:
                self._known.clear()
            self._form = form if merged is _UNLIKE else merged
            self._known.add(key)

    def specs(self) -> Any:
        """The inputs with an `InputSpec` for each tensor. None if nothing has been seen."""
        return _decode(self._form)

    def state_dict(self) -> Any:
        """What has been seen, as plain values."""
        return self._form

    def load_state_dict(self, state_dict: Any) -> None:
        """Add what another process has seen. The structure of this one's own inputs stands."""
        merged = state_dict if self._form is None else _merged(self._form, state_dict)
        self._form = self._form if merged is _UNLIKE else merged


def type_name(dtype: Any) -> str:
    """Such as "float32", for either kind of type that Paddle has."""
    name = str(dtype).rpartition(".")[2].lower()
    return _TYPES.get(name, name)


def _encode(node: Any) -> Any:
    if hasattr(node, "stop_gradient"):
        shape = [-1, *node.shape[1:]] if len(node.shape) else []
        return {"kind": "tensor", "dtype": type_name(node.dtype), "shape": shape}
    if not any(hasattr(leaf, "stop_gradient") for leaf in tree.leaves(node)):
        return None if node is None else "other"  # such as text, whose values are not kept
    if isinstance(node, Mapping):
        return {"kind": "dict", "keys": list(node), "items": [_encode(x) for x in node.values()]}
    kind = "named" if hasattr(node, "_fields") else "list" if isinstance(node, list) else "tuple"
    keys = list(getattr(node, "_fields", range(len(node))))
    return {"kind": kind, "keys": keys, "items": [_encode(item) for item in node]}


def _merged(old: Any, new: Any) -> Any:
    """`new`, with -1 for the sizes in which `old` differs, and in the order of its keys."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new if old == new else _UNLIKE
    if old["kind"] != new["kind"] or len(old.get("shape", ())) != len(new.get("shape", ())):
        return _UNLIKE
    if new["kind"] == "tensor":
        sizes = zip(old["shape"], new["shape"], strict=True)
        return {**new, "shape": [size if size == other else -1 for size, other in sizes]}
    found = dict(zip(new["keys"], new["items"], strict=True))
    if found.keys() != set(old["keys"]):
        return _UNLIKE
    items = [_merged(item, found[key]) for key, item in zip(old["keys"], old["items"], strict=True)]
    return _UNLIKE if _UNLIKE in items else {**old, "items": items}


def _decode(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node["kind"] == "tensor":
        return InputSpec(node["shape"], node["dtype"])
    keys, items = tuple(node["keys"]), [_decode(item) for item in node["items"]]
    if node["kind"] == "dict":
        return dict(zip(keys, items, strict=True))
    if node["kind"] == "named":
        return (Ragged if keys == Ragged._fields else namedtuple("Inputs", keys))(*items)
    return items if node["kind"] == "list" else tuple(items)
