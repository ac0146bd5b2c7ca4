"""Keeping a bad batch out of BatchNorm's running statistics."""

from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import assign, to_numpy
from fleettrain.core.weights import running_statistics
from fleettrain.errors import NonFiniteError


class StatisticsGuard:
    """Surrounds a step. Its forward pass writes the statistics before the loss can be checked."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        self._tensors = list(running_statistics(model).values())

    def __enter__(self) -> None:
        if self._tensors:
            self._before = paddle.concat(self._tensors)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._tensors and isinstance(error, NonFiniteError):
            ends = np.cumsum([tensor.shape[0] for tensor in self._tensors])
            pieces = np.split(to_numpy(self._before), ends[:-1])
            for tensor, values in zip(self._tensors, pieces, strict=True):
                assign(tensor, values)
