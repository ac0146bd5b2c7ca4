"""A table as a layer uses it: ids in, a tensor out, and the tensor's gradient back to the rows."""

from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import view, wrap
from fleettrain.errors import ConfigError, DataError
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.protocol import SharedRowStore, Spec
from fleettrain.sparse.table.table import Table
from fleettrain.sparse.training.cache import Cache


def as_ids(ids: Any, what: str = "ids") -> np.ndarray:
    array = ids.numpy() if isinstance(ids, paddle.Tensor) else np.asarray(ids)
    if array.dtype.kind not in "iu":
        raise DataError(f"An embedding's {what} must be integers, not {array.dtype}.")
    return array.astype(np.int64, copy=False)


def to_device(array: np.ndarray) -> paddle.Tensor:
    return wrap(array) if paddle.get_device() == "cpu" else paddle.to_tensor(array)


class Lookup:
    """The output is a leaf of Paddle's graph, whose gradient a hook sums by id."""

    def __init__(self, spec: Spec) -> None:
        self.table: Table | SharedRowStore = Table(spec)
        self.cache: Cache | None = None  # where the rows learn, if not in the table itself
        #: The ids and gradient rows of each look-up since the last update. None outside `fit`.
        self.gradients: list[tuple[np.ndarray, np.ndarray]] | None = None
        self.frozen = False
        self.filled = False  # whether `fit` or `load` has had the table
        self.refusal: str | None = None  # why a step must not use the table

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cache": None}  # a copy has a table of its own

    def learning_table(self, ids: np.ndarray) -> Table | SharedRowStore:
        """Where training reads and updates the rows of `ids`."""
        return self.cache.holding(ids) if self.cache else self.table

    def __call__(
        self,
        ids: np.ndarray,
        shape: tuple[int, ...],
        training: bool,
        *,
        outputs: np.ndarray | None = None,
        used: np.ndarray | None = None,
        mean: bool = False,
    ) -> paddle.Tensor:
        """Add the row of each `used` id to its place in `outputs`, of which there are `shape`."""
        if self.refusal:
            raise ConfigError(self.refusal)
        count = int(np.prod(shape))
        put = np.arange(count) if outputs is None else outputs
        if used is not None:
            ids, put = ids[used], put[used]
        keys, take = kernels.distinct(np.ascontiguousarray(ids))
        learning = training and self.gradients is not None and not self.frozen
        table = self.learning_table(keys) if learning else self.table
        pooled = kernels.add_rows(table.read(keys, learning), take, put, count)
        if mean:
            sizes = np.bincount(put, minlength=count).clip(1).astype(np.float32)[:, None]
            pooled /= sizes
        dim = pooled.shape[1]
        output = to_device(pooled.reshape(*shape, dim))

        def collect(gradient: paddle.Tensor) -> None:
            if self.gradients is None:
                raise ConfigError(
                    "A SparseEmbedding learns only inside Trainer.fit, and must be a sublayer of "
                    "the model when that call starts."
                )
            rows: np.ndarray = np.ascontiguousarray(view(gradient), np.float32).reshape(count, dim)
            rows = rows / sizes if mean else rows
            self.gradients.append((keys, kernels.add_rows(rows, put, take, len(keys))))

        if (training or self.gradients is not None) and not self.frozen:
            output.stop_gradient = False
            output.register_hook(collect)
        return output

    def take_gradient(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ids since the last call, and the summed gradient of each."""
        parts, self.gradients = self.gradients, []
        nothing = np.empty(0, np.int64), np.empty((0, self.table.spec.dim), np.float32)
        return kernels.merge(parts or [nothing])
