"""A model's weights as host arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import paddle

from fleettrain.compat.tensors import assign, to_numpy, view
from fleettrain.distributed.group import Group
from fleettrain.errors import CheckpointError

_BYTES_AT_ONCE = 1 << 23  # so that sharing needs no second copy of a large model


def get_weights(model: paddle.nn.Layer) -> dict[str, np.ndarray]:
    return {name: to_numpy(tensor) for name, tensor in model.state_dict().items()}


@contextmanager
def weights_kept(model: paddle.nn.Layer) -> Iterator[None]:
    """Put the weights back after the block."""
    before = get_weights(model)
    try:
        yield
    finally:
        set_weights(model, before)


def running_statistics(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """BatchNorm's means and variances: parameters that the forward pass changes."""
    found = model.named_parameters()
    return {n: p for n, p in found if n.rpartition(".")[2] in ("_mean", "_variance")}


def linear_weights(model: paddle.nn.Layer) -> set[str]:
    """The names of the matrices that PyTorch keeps transposed."""
    layers = model.named_sublayers(include_self=True)
    return {f"{n}.weight".lstrip(".") for n, s in layers if isinstance(s, paddle.nn.Linear)}


def torch_name(path: str) -> str:
    """What PyTorch calls a tensor of the same layers."""
    layer, dot, kind = path.rpartition(".")
    return layer + dot + {"_mean": "running_mean", "_variance": "running_var"}.get(kind, kind)


def listed(items: Sequence[str], separator: str = ", ", most: int = 3) -> str:
    """The first few of `items`, and how many more there are."""
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def share_weights(group: Group, tensors: Mapping[str, paddle.Tensor]) -> None:
    """On every rank: take the main rank's values of `tensors`."""
    left = list(tensors) if group.size > 1 else []
    while left:
        lot: dict[str, np.ndarray] = {}
        room = _BYTES_AT_ONCE
        while group.rank == 0 and left and room > 0:
            name = left.pop()
            lot[name] = view(tensors[name])
            room -= lot[name].nbytes
        lot, left = group.broadcast((lot, left))
        for name in lot.keys() & tensors.keys() if group.rank else ():
            assign(tensors[name], lot[name])


def differences(model: paddle.nn.Layer, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """A clause for each weight in which `model` differs from saved ones of these shapes."""
    own = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return {
        **{name: f"{name} is not in the saved weights" for name in own if name not in shapes},
        **{name: f"{name} is not in this model" for name in shapes if name not in own},
        **{
            name: f"{name} was saved as {list(shapes[name])} but is {list(shape)} here"
            for name, shape in own.items()
            if shapes.get(name, shape) != shape
        },
    }


def set_weights(model: paddle.nn.Layer, weights: Mapping[str, np.ndarray]) -> None:
    if found := differences(model, {name: array.shape for name, array in weights.items()}):
        raise CheckpointError(
            f"the saved weights belong to another model: {listed(list(found.values()), '; ')}. "
            "Build the model as it was, or take what fits with trainer.load(path, strict=False)"
        )
    for name, tensor in model.state_dict().items():
        assign(tensor, weights[name])
