"""A model's weights as host arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import paddle

from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.distributed.group import Group
from fleettrain.errors import CheckpointError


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


def share_weights(group: Group, tensors: Mapping[str, paddle.Tensor]) -> None:
    """On every rank: take the main rank's values of `tensors`."""
    if group.size > 1 and tensors:
        main = group.rank == 0
        values = group.broadcast({name: to_numpy(t) for name, t in tensors.items() if main})
        for name, tensor in tensors.items() if not main else ():
            assign(tensor, values[name])


def _check_shapes(model: paddle.nn.Layer, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse weights of these shapes, naming the difference, if they belong to another model."""
    own = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    differences = [
        *(f"{name} is not in the saved weights" for name in own if name not in shapes),
        *(f"{name} is not in this model" for name in shapes if name not in own),
        *(
            f"{name} was saved as {list(shapes[name])} but is {list(shape)} here"
            for name, shape in own.items()
            if shapes.get(name, shape) != shape
        ),
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise CheckpointError(
            f"the saved weights belong to another model: {'; '.join(differences[:3])}{more}"
        )


def set_weights(model: paddle.nn.Layer, weights: Mapping[str, np.ndarray]) -> None:
    _check_shapes(model, {name: array.shape for name, array in weights.items()})
    for name, tensor in model.state_dict().items():
        assign(tensor, weights[name])
