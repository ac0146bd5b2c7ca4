"""What the Trainer's methods take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import paddle
from numpy.typing import ArrayLike
from paddle.io import DataLoader, Dataset

from fleettrain.core.ragged import Ragged
from fleettrain.data.plan import Reader


class Indexable(Protocol):
    """Rows by number, as in a list or a Hugging Face `Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...


Field: TypeAlias = ArrayLike | Ragged | Mapping[str, ArrayLike]
Data: TypeAlias = Reader | Dataset | DataLoader | Indexable | Mapping[str, Field] | ArrayLike
LossFunction: TypeAlias = Callable[..., paddle.Tensor | list[paddle.Tensor] | Mapping[str, object]]
Optimizers: TypeAlias = paddle.optimizer.Optimizer | Sequence[paddle.optimizer.Optimizer]
Metric: TypeAlias = str | paddle.metric.Metric | Callable[..., object]
Metrics: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric]
