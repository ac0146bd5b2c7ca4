"""Making every rank's copy of the model and its loss equal to the main rank's."""

import numpy as np
import paddle

from fleettrain.compat.buffers import has_memory, replace
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.objective import Objective
from fleettrain.core.weights import running_statistics, share_weights
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError

Tensors = dict[str, paddle.Tensor]


def share_all(group: Group, objective: Objective) -> None:
    """On every rank: check that the models are alike, and take the main one's values."""
    if group.size > 1:
        saved = objective.model.state_dict()
        known = set(map(id, saved.values()))
        weights = {**saved, **{n: p for n, p in objective.named_parameters() if id(p) not in known}}
        _check_alike(group, weights)
        _share(group, objective, weights)


def share_buffers(group: Group, objective: Objective) -> None:
    """On every rank: take the main one's values of all that a forward pass may change."""
    if group.size > 1:
        saved = objective.model.state_dict()
        buffers = {n: t for n, t in saved.items() if not hasattr(t, "trainable")}
        _share(group, objective, {**buffers, **running_statistics(objective)})


def _check_alike(group: Group, weights: Tensors) -> None:
    def layout(tensor: paddle.Tensor) -> str:
        return f"{str(tensor.dtype).rpartition('.')[2].lower()} {list(tensor.shape)}"

    main, *others = group.gather({name: layout(tensor) for name, tensor in weights.items()})
    for rank, other in enumerate(others, 1):
        for name in {**main, **other}:
            if main.get(name) != other.get(name):
                raise ConfigError(
                    f"the ranks have different models: {name} is {main.get(name, 'missing')} on "
                    f"rank 0 and {other.get(name, 'missing')} on rank {rank}. Build the same model "
                    "on every rank, and take no size from one rank's share of the data."
                )


def _share(group: Group, objective: Objective, saved: Tensors) -> None:
    """Share `saved`, and all other buffers that have the main rank's shape and type."""
    share_weights(group, {name: tensor for name, tensor in saved.items() if has_memory(tensor)})
    known = set(map(id, saved.values()))
    buffers = {
        f"{name} {tensor.dtype} {tensor.shape}": tensor
        for name, tensor in objective.named_buffers()
        if id(tensor) not in known and has_memory(tensor) and 0 not in tensor.shape
    }
    own = {key: np.ascontiguousarray(to_numpy(tensor)) for key, tensor in buffers.items()}
    # As bytes, since a message cannot hold complex numbers.
    main = group.broadcast({key: array.view(np.uint8) for key, array in own.items()})
    for key in own.keys() & main.keys():
        if not np.array_equal(own[key].view(np.uint8), main[key]):
            # Not in place: `self.last = x` makes a buffer that lies in the script's own data.
            replace(buffers[key], main[key].view(own[key].dtype).reshape(buffers[key].shape))
