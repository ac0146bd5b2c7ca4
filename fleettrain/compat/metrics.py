"""The settings of Paddle's metric objects, which it keeps private."""

from typing import Any

import paddle

_DEFAULT_THRESHOLDS = 4095


def auc_settings(metric: paddle.metric.Auc) -> tuple[Any, int | None]:
    """The curve, and the number of thresholds if the script chose one."""
    thresholds = metric._num_thresholds
    return metric._curve, None if thresholds == _DEFAULT_THRESHOLDS else thresholds
