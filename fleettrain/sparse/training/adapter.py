"""Training a user's `nn.Embedding(sparse=True)` in a table."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import paddle
import xxhash
from paddle import Tensor, nn

from fleettrain.compat.embedding import padding_of, redirected, special_options
from fleettrain.compat.tensors import assign, gradient, to_numpy
from fleettrain.errors import ConfigError, DataError, PeerError
from fleettrain.sparse.table.table import CHUNK_BYTES, Spec
from fleettrain.sparse.training.lookup import Lookup, as_ids


class EmbeddingAdapter:
    """During `fit` the table has the true weights, with the row numbers as ids.

    The layer's parameter catches up whenever something asks for it, and a change that is then made
    to it goes back into the table.
    """

    def __init__(self, layer: nn.Embedding, name: str) -> None:
        self.weight, self.name, self._padding = layer.weight, name, padding_of(layer)
        if options := special_options(layer):
            self.refuse(f"uses {options[0]}")
        if self.weight.dtype == paddle.float64:
            self.refuse("is float64, and tables are float32")
        self.lookup = Lookup(Spec(self.weight.shape[1]))
        self.stale = False  # the table has changed since the parameter caught up
        self._handed_out: int | None = None  # the parameter's checksum when it was asked for

    def refuse(self, reason: str) -> NoReturn:
        raise ConfigError(
            f"The sparse embedding {self.name!r} {reason}, so it cannot be trained row by row. "
            "Build it with sparse=False."
        )

    @contextmanager
    def installed(self, layer: nn.Embedding) -> Iterator[None]:
        try:
            with redirected(layer, self._look_up, self._hand_out):
                yield
        except BaseException:
            with suppress(PeerError):
                self.sync_weights()  # so that an interrupted run keeps what it learned
            raise
        self.sync_weights()

    def upload(self, initial: Any, send: bool = True) -> None:
        """Make the parameter's values the true ones. Where workers share a table, one sends."""
        self.stale, self._handed_out = False, None
        if send:
            values = to_numpy(self.weight)
            for ids in self._runs():
                self.lookup.table.assign(ids, values[ids].astype(np.float32, copy=False), initial)

    def sync_weights(self) -> None:
        if self.stale:
            values = np.empty(self.weight.shape, np.float32)
            for ids in self._runs():
                values[ids] = self.lookup.table.read(ids)
            assign(self.weight, values)
            self.stale = False

    def keep_changes(self) -> None:
        handed_out, self._handed_out = self._handed_out, None
        if handed_out is not None and handed_out != self._checksum():
            self.upload(0.0)

    def check_gradient(self) -> None:
        if gradient(self.weight) is not None:
            self.weight.clear_gradient(False)
            self.refuse("has its weight used directly, beside its look-ups")

    def _hand_out(self) -> None:
        if self.stale or self._handed_out is None:
            self.sync_weights()
            self._handed_out = self._checksum()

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
