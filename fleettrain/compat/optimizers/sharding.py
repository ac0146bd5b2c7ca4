"""Fleet's sharding optimizer, outside `fleet.init`.

It decides which rank owns a parameter, and sends updated parameters round. Its own `step` is not
used: that refuses parameter groups and regularizers, and on Paddle 3 it clips by the norm of one
rank's share. `fleet.init` is not called because it would start a second gloo group.
"""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.collective import _get_global_group
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.optimizer import Optimizer

from fleettrain.compat.distributed import broadcast_in_pieces
from fleettrain.utils.patching import patched

Tensors = list[paddle.Tensor]
_SMALL = 1 << 16  # values, which take less time to copy than a message of their own takes


class Shards:
    """The owner of each of `parameters`."""

    def __init__(self, parameters: Tensors) -> None:
        group = _get_global_group()
        topology = SimpleNamespace(
            get_sharding_parallel_world_size=lambda: group.nranks,
            get_sharding_parallel_rank=lambda: group.rank,
            get_sharding_parallel_group=lambda: group,
        )
        # Fleet's own order fails on a scalar, and counts frozen parameters, which have no state.
        ordered = sorted(parameters, key=lambda p: (p.stop_gradient, -math.prod(p.shape)))
        with (
            patched(os, "environ", {**os.environ, "FLAGS_sharding_sort_parameters": "0"}),
            patched(fleet.fleet, "_user_defined_strategy", _strategy()),
            patched(dygraph_sharding_optimizer, "logger", logging.getLogger(__name__)),
        ):
            self._fleet = dygraph_sharding_optimizer.DygraphShardingOptimizer(
                paddle.optimizer.SGD(parameters=ordered), topology
            )
        self.owners: dict[str, int] = self._fleet._param2rank  # by parameter name

    def broadcast(self, parameters: Tensors) -> None:
        """Give every rank the owner's value of these parameters, which must have gradients."""
        shares = self._fleet._rank2params
        for rank in shares:
            shares[rank], small = [], defaultdict(list)
            for p in (p for p in parameters if self.owners[p.name] == rank):
                if math.prod(p.shape) < _SMALL:
                    small[p.dtype].append(p)
                elif p.place.is_cpu_place():
                    broadcast_in_pieces(p, rank)
                else:
                    shares[rank].append(p)
            for alike in small.values():
                _broadcast_together(alike, rank)
        self._fleet._sharding_sync_parameters()


def _broadcast_together(parameters: Tensors, owner: int) -> None:
    sizes, own = [math.prod(p.shape) for p in parameters], paddle.distributed.get_rank() == owner
    with paddle.no_grad():
        if own:
            flat = paddle.concat([p.reshape([-1]) for p in parameters])
        else:
            flat = paddle.empty([sum(sizes)], parameters[0].dtype)
        broadcast_in_pieces(flat, owner)
        for parameter, part in () if own else zip(parameters, flat.split(sizes), strict=True):
            parameter.copy_(part.reshape(parameter.shape), False)


def _strategy() -> Any:
    strategy = fleet.DistributedStrategy()
    settings = strategy.hybrid_configs["sharding_configs"]
    if hasattr(settings, "use_reduce_avg"):  # Paddle 3 warns about it without NCCL
        settings.use_reduce_avg = False
    return strategy


@contextmanager
def narrowed(optimizer: Optimizer, names: set[str]) -> Iterator[None]:
    """Let `optimizer` see only the parameters of these names, and not clip."""

    def own(parameters: Tensors) -> Tensors:
        return [p for p in parameters if p.name in names]

    groups = optimizer._param_groups
    if isinstance(groups[0], dict):
        groups = [{**g, "params": own(g["params"]), "grad_clip": None} for g in groups]
        groups = [group for group in groups if group["params"]]
    else:
        groups = own(groups)
    with (
        patched(optimizer, "_parameter_list", groups),
        patched(optimizer, "_param_groups", groups),
        patched(optimizer, "_grad_clip", None),
    ):
        yield


def drop_state(optimizer: Optimizer, names: set[str]) -> None:
    """Free what `optimizer` keeps for the parameters of these names."""
    masters = [optimizer._master_weights.pop(name, None) for name in names]
    names = names | {master.name for master in masters if master is not None}
    for by_name in optimizer._accumulators.values():
        for name in names:
            by_name.pop(name, None)
    for made in ("_already_create_accumulator", "_already_create_accumulater"):  # 3, and 2.6
        vars(optimizer).get(made, set()).difference_update(names)
    optimizer._use_multi_tensor = False  # that mode remembers which tensors it had
