"""The optimizer that fine-tunes published weights."""

from collections.abc import Sequence

import paddle

from fleettrain.core.recipe import Schedule

_STREAM_WARM_UP_STEPS = 500


class WarmUpLinear(paddle.optimizer.lr.LRScheduler):
    """A rise to `peak` over a tenth of the run, then a fall to zero if its length is known."""

    def __init__(self, peak: float, schedule: Schedule) -> None:
        self.total = schedule.total_steps
        self.warm_up = _STREAM_WARM_UP_STEPS if self.total is None else self.total // 10
        super().__init__(float(peak))

    def get_lr(self) -> float:
        step = self.last_epoch  # Paddle's name for the number of calls to step()
        if step < self.warm_up:
            return self.base_lr * (step + 1) / self.warm_up
        if self.total is None:
            return self.base_lr
        return self.base_lr * max(0, self.total - step) / max(1, self.total - self.warm_up)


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
