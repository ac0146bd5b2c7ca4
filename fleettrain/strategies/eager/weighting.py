"""The weight of a micro-batch's loss, which stays on the device wherever it can."""

from typing import TypeAlias

import paddle

from fleettrain.core.loss import Loss, StepOutput

#: A number on the host, or a float32 scalar on the device.
Factor: TypeAlias = "float | paddle.Tensor"


def weight_of(output: StepOutput, rows: int, loss: Loss, alone: bool) -> Factor:
    """What the loss is a mean over. `alone`: no other micro-batch shares the gradients.

    A script's own loss may be 0/0, whose NaN must be kept out of shared gradients. So only that
    weight is read before the backward pass.
    """
    if output.loss is None:
        return 0.0
    weight = rows if output.weight is None else output.weight
    if isinstance(weight, paddle.Tensor) and not weight.place.is_cpu_place():
        from_paddle = getattr(loss.function, "__module__", "").startswith("paddle.")
        if alone or from_paddle or loss.is_default:
            return _scalar(weight)
    return float(weight)


def scaled(loss: paddle.Tensor, scale: Factor) -> paddle.Tensor:
    """`loss * scale`, without an operation where that changes nothing."""
    if isinstance(scale, (int, float)):
        return loss if scale == 1 else loss * scale
    return loss * scale.astype(loss.dtype)


def _scalar(value: paddle.Tensor) -> paddle.Tensor:
    value = value.detach() if value.dtype == paddle.float32 else value.detach().astype("float32")
    return value.sum() if value.ndim else value
