"""Training a user's `nn.Embedding(sparse=True)` in a table."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import numpy as np
import paddle
import xxhash
from paddle import Tensor, nn

from fleettrain.compat.embedding import padding_of, redirected, special_options
from fleettrain.compat.tensors import assign, gradient, to_numpy
from fleettrain.errors import ConfigError, DataError, PeerError
from fleettrain.sparse.table.protocol import Initial, Spec
from fleettrain.sparse.table.table import CHUNK_BYTES
from fleettrain.sparse.training.lookup import Lookup, as_ids


class EmbeddingAdapter:
    """During `fit` the table has the true weights, with the row numbers as ids.

    The layer's parameter is synchronized whenever something asks for it, and a change that is then
    made to it goes back into the table.
    """

    def __init__(self, layer: nn.Embedding, name: str) -> None:
        self.weight, self.name, self._padding = layer.weight, name, padding_of(layer)
        if options := special_options(layer):
            self.refuse(f"uses {options[0]}")
        if self.weight.dtype == paddle.float64:
            self.refuse("is float64, and tables are float32")
        self.lookup = Lookup(Spec(self.weight.shape[1]))
        self.stale = False  # the table has changed since `sync_weights`
        self._lent: int | None = None  # the parameter's checksum when it was asked for

    def refuse(self, reason: str) -> NoReturn:
        """Raise the error that this layer cannot be trained in a table."""
        raise ConfigError(
            f"The sparse embedding {self.name!r} {reason}, so it cannot be trained row by row. "
            "Build it with sparse=False."
        )

    @contextmanager
    def installed(self, layer: nn.Embedding) -> Iterator[None]:
        """Send the layer's look-ups to the table. Afterwards it holds the trained weights."""
        try:
            with redirected(layer, self._look_up, self._before_access):
                yield
        except BaseException:
            with suppress(PeerError):
                self.sync_weights()  # so that an interrupted run keeps what it learned
            raise
        self.sync_weights()

    def upload(self, initial: Initial, send: bool = True) -> None:
        """Make the parameter's values the true ones. Where workers share a table, one sends."""
        self.stale, self._lent, self.lookup.fetched = False, None, {}
        if send:
            values = to_numpy(self.weight)
            for ids in self._runs():
                self.lookup.table.assign(ids, values[ids].astype(np.float32, copy=False), initial)

    def sync_weights(self) -> None:
        """Copy the table into the parameter, if it has changed."""
        if self.stale:
            values = np.empty(self.weight.shape, np.float32)
            for ids in self._runs():
                values[ids] = self.lookup.table.read(ids)
            assign(self.weight, values)
            self.stale = False

    def keep_changes(self) -> None:
        """Copy the parameter into the table, if the script has changed it."""
        lent, self._lent = self._lent, None
        if lent is not None and lent != self._checksum():
            self.upload(0.0)

    def check_gradient(self) -> None:
        """Refuse a gradient that reached the parameter itself, which the table would miss."""
        if gradient(self.weight) is not None:
            self.weight.clear_gradient(False)
            self.refuse("has its weight used directly, beside its look-ups")

    def _before_access(self) -> None:
        if self.stale or self._lent is None:
            self.sync_weights()
            self._lent = self._checksum()

    def _checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(self.weight.numpy().data)

    def _runs(self) -> Iterator[np.ndarray]:
        rows, dim = self.weight.shape
        count = max(1, CHUNK_BYTES // (8 + 4 * dim))
        return (np.arange(start, min(start + count, rows)) for start in range(0, rows, count))

    def _look_up(self, x: Tensor) -> Tensor:
        self.keep_changes()
        ids, rows = as_ids(x), self.weight.shape[0]
        flat = ids.reshape(-1)
        if len(flat) and not 0 <= flat.min() <= flat.max() < rows:
            raise DataError(
                f"The embedding {self.name!r} has rows 0 to {rows - 1}, but got the id "
                f"{flat[(flat < 0) | (flat >= rows)][0]}. SparseEmbedding takes any id."
            )
        used = None if self._padding is None else flat != self._padding
        output = self.lookup(flat, ids.shape, True, used=used)
        return output if output.dtype == self.weight.dtype else output.astype(self.weight.dtype)
