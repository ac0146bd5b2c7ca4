"""Reading from a device: many values at once, and never by `Tensor.item`.

Each read waits for all the work that is queued. `item` holds the GIL meanwhile, which stops the
heartbeat and the threads that load data. `numpy` does not.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from fleettrain.compat import host_copies
from fleettrain.compat.tensors import to_numpy
from fleettrain.utils import tree

_NARROW = (paddle.float32, paddle.float16, paddle.bfloat16)


def _on_device(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and not value.place.is_cpu_place()


def number(value: Any) -> float:
    """A tensor or an array of one element, or a number, as a float."""
    if type(value) is float:
        return value
    if _on_device(value):
        value = to_numpy(value)
    return float(value.item() if hasattr(value, "item") else value)


def numbers(values: Sequence[Any]) -> list[float]:
    """`number` of each, with one read."""
    far = [value.detach() for value in values if _on_device(value)]
    if len(far) < 2:
        return [number(value) for value in values]
    kind = paddle.float32 if all(value.dtype in _NARROW for value in far) else paddle.float64
    found = iter(_joined([value if value.dtype == kind else value.astype(kind) for value in far]))
    return [number(next(found) if _on_device(value) else value) for value in values]


def fetched(values: Any) -> Any:
    """A tree with arrays for its tensors that are on a device, with one read for each type."""
    if paddle.get_device() == "cpu":
        return values
    by_type = defaultdict(list)
    for leaf in filter(_on_device, tree.leaves(values)):
        if 0 not in leaf.shape and host_copies.find(leaf) is None:
            by_type[leaf.dtype].append(leaf)
    arrays = {
        id(tensor): array
        for group in by_type.values()
        for tensor, array in zip(group, _joined(group), strict=True)
    }

    def on_host(leaf: Any) -> Any:
        if id(leaf) in arrays:
            return arrays[id(leaf)]
        return to_numpy(leaf) if _on_device(leaf) else leaf

    return tree.map_leaves(on_host, values)


def _joined(tensors: list[paddle.Tensor]) -> list[np.ndarray]:
    """Tensors of one type as arrays."""
    if len(tensors) == 1:
        return [to_numpy(tensors[0])]
    with paddle.no_grad():  # a plug-in device may be unable to reshape a tensor without axes
        flat = [tensor.reshape([-1]) if tensor.ndim else tensor.unsqueeze(0) for tensor in tensors]
        whole = to_numpy(paddle.concat(flat))
    shapes = [tuple(tensor.shape) for tensor in tensors]
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    parts = np.split(whole, ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
