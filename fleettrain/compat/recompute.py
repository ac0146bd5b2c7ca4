"""Running a layer's forward pass again during backward, with the same result and no side effects.

Paddle's reentrant mode fails under `DataParallel` and drops gradients when the input needs none,
so this builds on its other mode. That one updates BatchNorm's statistics twice, forgets AMP's
`use_promote`, and on 2.6 cannot restore the CPU's generator.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from fleettrain.errors import ConfigError
from fleettrain.utils.tree import leaves, map_leaves

# Parameters that the forward pass of a normalisation layer changes.
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")


def recomputed(layer: paddle.nn.Layer, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `forward`, keeping its inputs for the backward pass instead of its activations."""
    from paddle.distributed.fleet.utils import recompute

    tracer = paddle.base.framework._dygraph_tracer()
    with _replaced(tracer, "_amp_level", paddle.base.core.AmpLevel.O0):  # or O2 would cast
        before = [(owner, name, owner[name].detach().clone()) for owner, name in _changing(layer)]
    randomness, promote = _randomness(), tracer._use_promote
    inputs = map_leaves(lambda leaf: leaf, (args, kwargs))  # the caller may reuse its lists
    versions = _versions(inputs)
    calls = 0

    def run(_: paddle.Tensor) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return forward(*args, **kwargs)
        if _versions(inputs) != versions:
            raise ConfigError(
                f"{type(layer).__name__} cannot be recomputed, because its input was changed in "
                "place. Leave it out of Recompute, or use operations that return a new tensor."
            )
        with _rewound(before, randomness), _replaced(tracer, "_use_promote", promote):
            return forward(*inputs[0], **inputs[1])

    # Paddle warns on every call unless an argument takes a gradient.
    token = paddle.empty([0])
    token.stop_gradient = False
    return recompute(run, token, use_reentrant=False, preserve_rng_state=False)


def _changing(layer: paddle.nn.Layer) -> Iterator[tuple[dict[str, Any], str]]:
    for part in layer.sublayers(include_self=True):
        statistics = [(part._parameters, name) for name in _STATISTICS]
        for owner, name in statistics + [(part._buffers, name) for name in part._buffers]:
            tensor = owner.get(name)
            if tensor is not None and tensor.stop_gradient and tensor._is_initialized():
                yield owner, name


def _versions(inputs: Any) -> list[int]:
    return [leaf.inplace_version for leaf in leaves(inputs) if isinstance(leaf, paddle.Tensor)]


def _randomness() -> tuple[Any, ...]:
    # Kernels that a device lacks run on the CPU, and draw from the CPU's generator.
    cpu = paddle.base.core.default_cpu_generator().get_state()
    return paddle.get_rng_state(), cpu, np.random.get_state(), random.getstate()


def _set_randomness(states: tuple[Any, ...]) -> None:
    paddle.set_rng_state(states[0])
    paddle.base.core.default_cpu_generator().set_state(states[1])
    np.random.set_state(states[2])
    random.setstate(states[3])


@contextmanager
def _rewound(tensors: list[tuple[Any, str, Any]], randomness: tuple[Any, ...]) -> Iterator[None]:
    """Let the layer work on copies of its earlier buffers, and draw the earlier numbers."""
    now, current = _randomness(), [(owner, name, owner[name]) for owner, name, _ in tensors]
    try:
        _set_randomness(randomness)
        for owner, name, tensor in tensors:
            owner[name] = tensor
        yield
    finally:
        _set_randomness(now)
        for owner, name, tensor in current:
            owner[name] = tensor


@contextmanager
def _replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
