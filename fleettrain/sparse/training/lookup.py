"""A table as a layer uses it: ids in, a tensor out, and the tensor's gradient back to the rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy, view, wrap
from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.protocol import Initial, SharedRowStore, Spec
from fleettrain.sparse.table.table import CHUNK_BYTES, Table
from fleettrain.sparse.training.cache import Cache

_MAX_CALLS = 4096  # a script may go on calling the model after the Trainer's last batch


def as_ids(ids: Any, what: str = "ids") -> np.ndarray:
    array = to_numpy(ids) if isinstance(ids, paddle.Tensor) else np.asarray(ids)
    if array.dtype.kind not in "iu":
        raise DataError(
            f"An embedding's {what} must be integers, not {array.dtype}. "
            "Store them as int64, or hash them with Tabular."
        )
    return array.astype(np.int64, copy=False)


def to_device(array: np.ndarray) -> paddle.Tensor:
    return wrap(array) if paddle.get_device() == "cpu" else paddle.to_tensor(array)


class Call(NamedTuple):
    """A look-up, as the prefetcher learns from it."""

    ids: np.ndarray | Ragged
    learning: bool
    asked: bool  # whether it made a request of its own


class _Fetched(NamedTuple):
    places: np.ndarray  # an index of `ids`
    ids: np.ndarray
    weights: np.ndarray


class Lookup:
    """The output is a leaf of Paddle's graph, whose gradient a hook sums by id."""

    def __init__(self, spec: Spec) -> None:
        self.table: Table | SharedRowStore = Table(spec)
        self.cache: Cache | None = None  # where the rows learn, if not in the table itself
        #: The ids and gradient rows of each look-up since the last update. None outside `fit`.
        self.gradients: list[tuple[np.ndarray, np.ndarray]] | None = None
        #: With a `min_count`, the ids of each of those look-ups and how often each occurred.
        self.counts: list[tuple[np.ndarray, np.ndarray]] = []
        self.initial: Initial = 0.0  # the optimizer's state of a new row
        #: The rows that were fetched ahead for this batch, by whether they are for learning.
        self.fetched: dict[bool, _Fetched] = {}
        self.calls: list[Call] | None = None  # those of this batch, while a prefetcher listens
        self.frozen = False
        self.filled = False  # whether `fit` or `load` has had the table
        self.refusal: str | None = None  # why a step must not use the table

    def __getstate__(self) -> dict[str, Any]:
        # A copy has a table of its own.
        return {**vars(self), "cache": None, "fetched": {}, "calls": None}

    def assign(self, ids: np.ndarray, weights: np.ndarray) -> None:
        """Set the weights of some rows, in runs that fit a message."""
        self.fetched, count = {}, max(1, CHUNK_BYTES // (8 + 4 * self.table.spec.dim))
        for start in range(0, len(ids), count):
            run = slice(start, start + count)
            self.table.assign(ids[run], np.asarray(weights[run], np.float32), self.initial)

    def prune(self, min_count: int, max_age: int | None) -> None:
        """As `RowStore.prune`."""
        self.fetched = {}
        self.table.prune(min_count, max_age)

    def fetch(self, ids: np.ndarray, learning: bool) -> Callable[[], None]:
        """Queue a request for rows that look-ups will want. Calling the result takes them in."""
        assert not isinstance(self.table, Table)
        keys, _ = kernels.distinct(ids, places := kernels.new_index(len(ids)))
        if learning and self.cache:
            return self.cache.fetch(keys)
        read = self.table.read_later(keys, learning)
        return lambda: self.fetched.update({learning: _Fetched(places, keys, read())})

    def _read(self, keys: np.ndarray, learning: bool) -> tuple[np.ndarray, bool]:
        """The weights of `keys`, and whether they took a request."""
        if learning and self.cache:
            asked = bool(len(self.cache.missing(keys)))
            return self.cache.holding(keys).read(keys, True), asked
        if fetched := self.fetched.get(learning):
            found = kernels.find(fetched.places, fetched.ids, keys)
            if not len(found) or found.min() >= 0:
                return fetched.weights.take(found, 0), False
        return self.table.read(keys, learning), True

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
        lengths: np.ndarray | None = None,
        used: np.ndarray | None = None,
        mean: bool = False,
    ) -> paddle.Tensor:
        """Add the row of each `used` id to its place in `outputs`, of which there are `shape`.

        `lengths` are those of the `Ragged` that the ids came in, if they did.
        """
        if self.refusal:
            raise ConfigError(self.refusal)
        count, given = math.prod(shape), ids
        put = np.arange(count) if outputs is None else outputs
        if used is not None:
            ids, put = ids[used], put[used]
        keys, take = kernels.distinct(np.ascontiguousarray(ids))
        learning = training and self.gradients is not None and not self.frozen
        weights, asked = self._read(keys, learning)
        if self.calls is not None and len(self.calls) < _MAX_CALLS:
            source = given.reshape(shape) if lengths is None else Ragged(given, lengths)
            self.calls.append(Call(source, learning, asked))
        if learning and self.table.spec.min_count > 1:
            self.counts.append((keys, np.bincount(take, minlength=len(keys)).astype(np.uint32)))
        pooled = kernels.add_rows(weights, take, put, count)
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

    def take_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The `counts` since the last call, end to end."""
        (ids, counts), self.counts = zip(*self.counts, strict=True), []
        return np.concatenate(ids), np.concatenate(counts)

    def take_gradient(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ids since the last call, and the summed gradient of each."""
        parts, self.gradients = self.gradients, []
        nothing = np.empty(0, np.int64), np.empty((0, self.table.spec.dim), np.float32)
        return kernels.merge(parts or [nothing])
