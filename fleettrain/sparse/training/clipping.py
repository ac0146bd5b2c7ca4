"""An optimizer's gradient clip, over tables and dense parameters together."""

import math
from typing import Any

import paddle
from paddle import nn

from fleettrain.compat.tensors import gradient, squared_norm
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.learner import Learner, squared_norms


@paddle.no_grad()
def clip_and_apply(group: dict[str, Any], scales: dict[Learner, float]) -> None:
    """Update the tables of one parameter group, each by its gradient times its scale."""
    clip = group["grad_clip"]
    clipped = [each for each in scales if clip and getattr(each.handle, "need_clip", True)]
    bounds: tuple[float, ...] = ()
    if isinstance(clip, nn.ClipGradByValue):
        bounds = clip.min, clip.max
    elif isinstance(clip, nn.ClipGradByNorm):
        for each, square in squared_norms(clipped).items():
            norm = abs(scales[each]) * math.sqrt(square)
            scales[each] *= clip.clip_norm / max(norm, clip.clip_norm)
    elif isinstance(clip, nn.ClipGradByGlobalNorm) and clipped:
        found = (gradient(p) for p in group["params"] if getattr(p, "need_clip", True))
        dense = [tensor for tensor in found if tensor is not None]
        squares = squared_norm(dense)
        squares += sum(scales[each] ** 2 * own for each, own in squared_norms(clipped).items())
        shrink = clip.clip_norm / max(math.sqrt(squares), clip.clip_norm)
        # After this, the optimizer's own clip of the dense gradients has nothing left to do.
        for tensor in dense if shrink < 1 else ():
            tensor.scale_(shrink)
        scales.update({each: scales[each] * shrink for each in clipped})
    elif clipped:
        raise ConfigError(
            f"{type(clip).__name__} cannot clip a sparse table. Use ClipGradByValue, "
            "ClipGradByNorm or ClipGradByGlobalNorm."
        )
    for each, scale in scales.items():
        each.finish(scale, *(bounds if each in clipped else ()))
