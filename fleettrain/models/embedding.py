"""An embedding for any 64-bit id."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import paddle
from paddle.nn.initializer import Initializer

from fleettrain.compat.embedding import distribution_of, split_initializer
from fleettrain.compat.loading import mark_loaded
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError, suggest
from fleettrain.sparse.table.distribution import Distribution
from fleettrain.sparse.table.protocol import Spec
from fleettrain.sparse.table.waiting import MAX_COUNT
from fleettrain.sparse.training.detect import TableLayer
from fleettrain.sparse.training.lookup import Lookup, as_ids

_POOLINGS = ("sum", "mean")


class SparseEmbedding(TableLayer):
    """An embedding that needs no vocabulary: it gains a row for each 64-bit id that training sees.

    The rows live in this process, sharded over the workers or on servers, as the launch decides.
    They learn inside `Trainer.fit`, from the optimizer that holds the layer's `parameters()`.
    `state_dict()` does not hold them: use the Trainer's `save`, `load` and `export`.

    Args:
        dim: the length of a row, up to 65,536.
        pooling: "sum" or "mean", over the ids of a ragged slot. An empty slot gives zeros.
            None keeps a vector for each id, as for a history: see `forward` and `mask`.
        per_slot: whether equal ids in different slots (the last axis) get different rows.
        padding_idx: an id that gives zeros, gets no row and does not count towards a mean.
        min_count: an id gets its row in the step in which training has looked it up this often, up
            to 65,535. Until then it gives zeros, and only its count is kept.
        max_age: an id that none of this many updates has seen loses its row, or its count. That
            is checked every `max_age // 4` updates.
        init_scale: first values are uniform within this distance of zero: 0.01, if `weight_attr`
            has no initializer. They follow from the Trainer's seed, the layer's name and the id.
        max_bytes: the most that one process may hold of the table. By default, the tables of a
            process share 80% of the host's memory.
        weight_attr: a `ParamAttr` with the table's learning-rate factor, regularizer, `trainable`
            or initializer: `Constant`, `Uniform`, `Normal` or `TruncatedNormal`.

    Example:
        >>> model = paddle.nn.Sequential(SparseEmbedding(8), paddle.nn.Linear(8, 2))
        >>> users, labels = np.array([7, 10**15, 7]), np.array([0, 1, 0])
        >>> history = Trainer(model, progress=False).fit((users, labels))
        >>> model[0].num_rows
        2
    """

    def __init__(
        self,
        dim: int,
        *,
        pooling: Literal["sum", "mean"] | None = "sum",
        per_slot: bool = False,
        padding_idx: int | None = None,
        min_count: int = 1,
        max_age: int | None = None,
        init_scale: float | None = None,
        max_bytes: int | None = None,
        weight_attr: paddle.ParamAttr | Initializer | None = None,
    ) -> None:
        super().__init__()
        if pooling is not None and pooling not in _POOLINGS:
            raise ConfigError(f"Unknown pooling {pooling!r}. {suggest(pooling, _POOLINGS)}")
        if weight_attr is False:
            raise ConfigError(
                "A table has weights. To freeze them, use ParamAttr(trainable=False)."
            )
        if not isinstance(min_count, (int, np.integer)) or not 1 <= min_count <= MAX_COUNT:
            raise ConfigError(
                f"min_count must be a whole number from 1 to {MAX_COUNT:,}, not {min_count!r}."
            )
        if max_age is not None and (not isinstance(max_age, (int, np.integer)) or max_age < 1):
            raise ConfigError(f"max_age must be None or a whole number from 1, not {max_age!r}.")
        self.dim, self.pooling, self.per_slot = dim, pooling, per_slot
        self.padding_idx = None if padding_idx is None else int(as_ids(padding_idx))
        attr, initializer = split_initializer(weight_attr)
        spec = Spec(int(dim), max_bytes=None if max_bytes is None else int(max_bytes))
        spec = spec._replace(min_count=int(min_count), max_age=max_age and int(max_age))
        self.lookup = Lookup(_with_first_values(spec, init_scale, initializer))
        self.handle = self.create_parameter([1], attr, "float32")
        self.built_frozen = not attr.trainable

    def forward(self, ids: paddle.Tensor | np.ndarray | Ragged) -> paddle.Tensor:
        """The rows of `ids`. Outside training, an id without a row gives zeros.

        Args:
            ids: integers of any shape, which give `[*shape, dim]`; or a `Ragged`, which is pooled
                by slot into `[*lengths.shape, dim]`. With `pooling=None` it gives
                `[*lengths.shape, longest, dim]`, with zeros after the end of each list.
        """
        self.check_filled()
        outputs = lengths = None
        if isinstance(ids, Ragged):
            flat, lengths = as_ids(ids.ids).reshape(-1), as_ids(ids.lengths, "lengths")
            if lengths.sum() != len(flat) or ((lengths < 0) | (lengths > len(flat))).any():
                raise DataError(
                    f"A Ragged's lengths do not add up to its {len(flat)} ids. "
                    "Count the ids of each row and slot in lengths."
                )
            shape, outputs = lengths.shape, np.repeat(np.arange(lengths.size), lengths.reshape(-1))
        else:
            array = as_ids(ids)
            shape, flat = array.shape, array.reshape(-1)
        used = None if self.padding_idx is None else flat != self.padding_idx
        if self.per_slot and len(shape) > 1:
            salts = np.broadcast_to(self.salts(shape[-1]), shape).reshape(-1)
            flat = flat ^ (salts if outputs is None else salts[outputs])
        if lengths is not None and self.pooling is None:
            mask = Ragged(flat, lengths).mask()
            shape, outputs = mask.shape, np.flatnonzero(mask)
        mean = outputs is not None and self.pooling == "mean"
        return self.lookup(
            flat, shape, self.training, outputs=outputs, lengths=lengths, used=used, mean=mean
        )

    def mask(self, ids: paddle.Tensor | np.ndarray | Ragged) -> paddle.Tensor:
        """Which vectors of an unpooled look-up stand for an id, and not for padding.

        Args:
            ids: as for `forward`. The result is bool, with the output's shape less its last axis.
        """
        if isinstance(ids, Ragged):
            lists = Ragged(as_ids(ids.ids).reshape(-1), as_ids(ids.lengths, "lengths"))
            array, mask = lists.padded(), lists.mask()
        else:
            array = as_ids(ids)
            mask = np.ones(array.shape, bool)
        if self.padding_idx is not None:
            mask &= array != self.padding_idx
        return paddle.to_tensor(mask)

    def settings(self) -> dict[str, Any]:
        """The arguments that decide what a row means. A save records them, and a load checks."""
        return {
            "dim": int(self.dim),
            "pooling": self.pooling,
            "per_slot": bool(self.per_slot),
            "padding_idx": self.padding_idx,
        }

    @staticmethod
    def salts(slots: int) -> np.ndarray:
        """With `per_slot`, the table knows an id of slot `s` as `id ^ salts(slots)[s]`."""
        return (np.arange(slots, dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)).view(np.int64)

    @property
    def num_rows(self) -> int:
        """How many ids have a row, over all shards."""
        return len(self.lookup.table)

    @property
    def num_waiting(self) -> int:
        """How many ids have occurred, but fewer than `min_count` times."""
        return self.lookup.table.status().waiting

    def set_rows(
        self,
        ids: paddle.Tensor | np.ndarray | Sequence[int],
        weights: paddle.Tensor | np.ndarray,
        *,
        slot: int | None = None,
    ) -> None:
        """Put vectors in, such as pretrained ones. In a job, make the same call on every worker.

        The ids get a row whatever `min_count` says, and their age starts anew. Other rows stay.

        Args:
            ids: `[n]` distinct integers. The vector of `padding_idx` is left out.
            weights: `[n, dim]` numbers.
            slot: with `per_slot`, whose ids they are. Those of `rows()` are already salted, and
                go back with `slot=0`.

        Example:
            >>> table = SparseEmbedding(2)
            >>> table.set_rows([7, 10**15], np.eye(2))
            >>> table.num_rows
            2
        """
        keys = as_ids(ids)
        values = to_numpy(weights) if isinstance(weights, paddle.Tensor) else np.asarray(weights)
        if keys.ndim != 1 or values.shape != (len(keys), self.dim):
            raise DataError(
                f"set_rows takes ids of [n] and weights of [n, {self.dim}], not "
                f"{list(keys.shape)} and {list(values.shape)}."
            )
        if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
            raise DataError("set_rows takes finite numbers as weights. Drop or fill the others.")
        distinct, counts = np.unique(keys, return_counts=True)
        if len(distinct) < len(keys):
            raise DataError(
                f"set_rows got several vectors for the id {distinct[counts > 1][0]}. "
                "Give each id once."
            )
        if self.per_slot and (slot is None or slot < 0):
            raise ConfigError("Each slot has its own rows here: give set_rows a slot=, from 0 up.")
        if slot is not None and not self.per_slot:
            raise ConfigError("All slots share their rows here: drop slot=, or set per_slot=True.")
        if self.padding_idx is not None and not (used := keys != self.padding_idx).all():
            keys, values = keys[used], values[used]
        self.lookup.assign(keys ^ self.salts((slot or 0) + 1)[-1], values)
        self.lookup.filled = True
        mark_loaded([self.handle])

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The whole table, gathered in this process.

        Returns:
            The ids as int64 `[n]`, in ascending order, and their weights as float32 `[n, dim]`.
            With `per_slot` the ids are salted: see `salts`.
        """
        parts = [(np.empty(0, np.int64), np.empty((0, self.dim), np.float32))]
        parts += [(rows.ids, rows.weights) for rows in self.lookup.table.chunks()]
        ids, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(ids)
        return ids[order], weights[order]

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        """Drop the rows of rare and stale ids. In a job, call it on every worker at the same step.

        Counts and ages last through every `fit`, `save`, `load` and change of optimizer.

        Args:
            min_count: drop a row that fewer updates than this have touched.
            max_age: drop a row that none of the table's last `max_age` updates has touched, and
                the count of a waiting id that none has seen.
        """
        self.lookup.prune(min_count, max_age)

    def extra_repr(self) -> str:
        """What `print(model)` shows of this layer."""
        return f"{self.dim}, pooling={self.pooling!r}"


def _with_first_values(spec: Spec, init_scale: float | None, initializer: object) -> Spec:
    if initializer is None:
        return spec._replace(init_scale=0.01 if init_scale is None else float(init_scale))
    if init_scale is not None:
        raise ConfigError("init_scale and weight_attr's initializer both apply: drop one.")
    fields = distribution_of(initializer)
    if fields is None:
        raise ConfigError(
            f"A table has no fixed number of rows, so {type(initializer).__name__} cannot fill it. "
            "Use Constant, Uniform, Normal or TruncatedNormal."
        )
    drawn = Distribution(**{name: float(value) for name, value in fields.items()})
    if drawn == Distribution(low=-drawn.high, high=drawn.high):  # Paddle's server takes only this
        return spec._replace(init_scale=drawn.high)
    return spec._replace(distribution=drawn)
