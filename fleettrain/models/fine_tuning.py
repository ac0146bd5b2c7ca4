"""The optimizer that fine-tunes published weights."""

from collections.abc import Sequence

import paddle

from fleettrain.core.recipe import Schedule
from fleettrain.models.schedules import WarmUpLinear


def adamw(
    model: paddle.nn.Layer,
    schedule: Schedule,
    peak: float,
    weight_decay: float,
    head: Sequence[paddle.Tensor],
    head_speed: float,
) -> paddle.optimizer.Optimizer:
    """AdamW with gradients clipped at 1, and `head_speed` times the rate for the `head`."""
    for parameter in head:
        parameter.optimize_attr = {**parameter.optimize_attr, "learning_rate": head_speed}
    decayed = {parameter.name for parameter in model.parameters() if len(parameter.shape) > 1}
    return paddle.optimizer.AdamW(
        WarmUpLinear(peak, schedule),
        parameters=model.parameters(),
        weight_decay=float(weight_decay),
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
    )
