"""What the Trainer's methods take."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import paddle
from numpy.typing import ArrayLike
from paddle.io import DataLoader, Dataset

from fleettrain.core.ragged import Ragged
from fleettrain.data.plan import Reader

Field: TypeAlias = ArrayLike | Ragged | Mapping[str, ArrayLike]
Data: TypeAlias = Reader | Dataset | DataLoader | Sequence[Field] | Mapping[str, Field] | ArrayLike
LossFunction: TypeAlias = Callable[..., paddle.Tensor | list[paddle.Tensor] | Mapping[str, object]]
Metric: TypeAlias = str | paddle.metric.Metric | Callable[..., object]
Metrics: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric]
