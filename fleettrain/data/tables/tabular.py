"""A table of numeric, categorical and list columns, for the CTR models."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from fleettrain.data.plan import Batch, Plan, Reader
from fleettrain.data.prefetch import prefetch
from fleettrain.data.tables import cells, labels
from fleettrain.data.tables.classes import numbering
from fleettrain.data.tables.description import mismatch, slots_of
from fleettrain.data.tables.epoch import PIECES_PER_WINDOW, Recycler, Request, epoch, join
from fleettrain.data.tables.features import VERSION, Encoded, Features, blaming
from fleettrain.data.tables.file import Piece
from fleettrain.data.tables.table import Records, TableFiles, TableSource
from fleettrain.errors import ConfigError, DataError, check_counts, suggest

Names = str | Iterable[str] | None
_KEYS = ("dense", "ids", "label", "sample_weight")
_SAMPLE_ROWS = 256


class Tabular(Reader):
    """Streams named columns into batches that the CTR models take.

    A batch is a dict. `dense` is float32 [rows, num_dense]. `ids` is int64 [rows, num_slots], or
    with `lists` a `Ragged`. Then come `label`, `sample_weight` and the columns of `keep`.

    Args:
        source: CSV, TSV, JSON Lines or Parquet, as a file, folder, glob, fsspec URL or list of
            those; or a DataFrame.
        label: the label's column. With several, `label` in a batch is a dict by their names.
        numeric: the columns of `dense`. A missing value is 0.
        categorical: the first slots. Each value is hashed, and a missing one has an id of its own.
        lists: the last slots, with any number of values in a row.
        weight: the column that weighs rows in the loss and the metrics.
        keep: columns to carry unchanged into the batches and into written predictions.
        share_ids: gives a column the ids of another, as in `{"history": "item"}`.
        scale: "log" turns a numeric value x into sign(x) * log(1 + |x|). None leaves it as it is.
        list_separator: what splits a list that is stored as plain text. Left out, it is "|".
        classes: for a label that holds names, the names in the order of their numbers.
        label_dtype: "int64" or "float32". Left out, it is float32 for a column stored as floats.
        columns: the names of all columns, for text without a header.
        decimal: the decimal mark of numbers that are stored as text, "." or ",".
        quoted: False if quotes in a text file are plain text.
        buffer_bytes: how much data is held and shuffled at a time.

    Example:
        >>> rows = [{"click": 1, "price": 9.5, "user": "ann", "tags": ["new", "red"]}]
        >>> data = Tabular(rows, label="click", numeric="price", categorical="user", lists="tags")
        >>> data.num_slots, data.num_dense
        (2, 1)
    """

    def __init__(
        self,
        source: TableSource,
        label: Names = None,
        *,
        numeric: Names = None,
        categorical: Names = None,
        lists: Names = None,
        weight: str | None = None,
        keep: Names = None,
        share_ids: Mapping[str, str] | None = None,
        scale: Literal["log"] | None = "log",
        list_separator: str | None = None,
        classes: Sequence[object] | None = None,
        label_dtype: Literal["int64", "float32"] | None = None,
        columns: Sequence[str] | None = None,
        decimal: Literal[".", ","] = ".",
        quoted: bool | None = None,
        buffer_bytes: int = 32 << 20,
    ) -> None:
        check_counts(buffer_bytes=buffer_bytes)
        _check_choice("scale", scale, ("log", None))
        _check_choice("label_dtype", label_dtype, ("int64", "float32", None))
        _check_choice("decimal", decimal, (".", ","))
        if list_separator is not None and not (list_separator and isinstance(list_separator, str)):
            raise ConfigError(f'list_separator must be text such as "|", not {list_separator!r}')
        self._labels, self.keep = _names("label", label), _names("keep", keep)
        self.labelled, self.buffer_bytes = bool(self._labels), int(buffer_bytes)
        self._classes = None if classes is None else numbering(classes)
        self._description: dict[str, Any] = {
            "format": "table",
            "version": VERSION,
            "numeric": _names("numeric", numeric),
            "categorical": _names("categorical", categorical),
            "lists": _names("lists", lists),
            "share_ids": dict(share_ids or {}),
            "scale": scale,
            "list_separator": list_separator or "|",
        }
        #: The names of the slots, in the order of `ids`.
        self.slots = _names("categorical and lists", slots_of(self._description))
        self._check_roles()
        self._features = Features(self._description, decimal)
        self._table = TableFiles(
            source,
            [*self._features.names, *self._labels, *_names("weight", weight)],
            carried=self.keep,
            columns=columns,
            quoted=quoted,
            piece_bytes=max(self.buffer_bytes // PIECES_PER_WINDOW, 64),
        )
        sample = self._table.head(_SAMPLE_ROWS)
        if list_separator is None:
            for name in self._features.lists:
                _check_separator(sample, name)
        #: For each field beside the inputs: its column, and how to convert that.
        self._others: dict[tuple[str, ...], tuple[str, Callable[[pa.Array], np.ndarray]]] = {}
        for name in self._labels:
            if self._classes:
                read = partial(
                    labels.named_labels, dtype=label_dtype or "int64", named=self._classes
                )
            else:
                floats = any(sample.map(name, partial(labels.is_fractional, decimal=decimal)))
                dtype = label_dtype or ("float32" if floats else "int64")
                read = partial(labels.labels, dtype=dtype, decimal=decimal)
            self._others[("label", name) if len(self._labels) > 1 else ("label",)] = name, read
        if weight is not None:
            self._others["sample_weight",] = weight, partial(labels.weights, decimal=decimal)
        for name in self.keep:
            self._others.setdefault((name,), (name, labels.kept))

    @property
    def num_slots(self) -> int:
        """The number of categorical and list columns."""
        return len(self.slots)

    @property
    def num_dense(self) -> int:
        """The number of numeric columns."""
        return len(self._features.numeric)

    def count(self) -> int | None:
        return self._table.count()

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        windows = epoch(
            self._table, plan, self.buffer_bytes, partial(self._decode, Recycler(), Recycler())
        )
        with closing(prefetch(windows, depth=1)) as ahead:
            for window in ahead:
                yield from window
                del window  # before the next is begun, which may then take its memory

    def fingerprint(self) -> dict[str, Any]:
        return {
            **self._table.fingerprint(),
            "the label's column": self._labels,
            "the columns": sorted(self._features.names),
        }

    def vocabulary(self) -> dict[str, Any]:
        """`"inputs"` describes how raw values become inputs, for `to_inputs`."""
        named = {"classes": dict(self._classes)} if self._classes else {}
        return {"inputs": copy.deepcopy(self._description), **named}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        self._check_follows(vocabulary, may_grow=False)
        named = vocabulary.get("classes") or {}
        if any(named.get(name, own) != own for name, own in (self._classes or {}).items()):
            order = sorted(named, key=named.__getitem__)
            raise DataError(f"{self._table}: pass classes={order!r:.300}, as in training.")

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        self._check_follows(vocabulary, may_grow=True)

    def _check_follows(self, vocabulary: dict[str, Any], may_grow: bool) -> None:
        trained = vocabulary.get("inputs")
        if trained and (fault := mismatch(trained, self._description, may_grow)):
            raise DataError(f"{self._table}: {fault}")

    def _check_roles(self) -> None:
        features = [*self._description["numeric"], *self.slots]
        if not features:
            raise ConfigError("Name the model's inputs with numeric=, categorical= or lists=.")
        for name in self._labels:
            if name in features:
                raise ConfigError(
                    f"{name!r} is the label, so it cannot be an input too. "
                    "Take it out of the inputs."
                )
        for name in self.keep:
            if name in _KEYS and not (name == "label" and self._labels == [name]):
                raise ConfigError(
                    f"keep= cannot carry {name!r}: a batch uses that key itself. Rename the column."
                )
        shared = self._description["share_ids"]
        for name, other in shared.items():
            if unknown := [own for own in (name, other) if own not in self.slots]:
                nearest = suggest(str(unknown[0]), self.slots)
                raise ConfigError(f"share_ids names {unknown[0]!r}, which is no slot. {nearest}")
            if shared.get(other, other) != other:
                raise ConfigError(f"share_ids: give {name!r} the ids of {shared[other]!r} itself.")
        if self._classes and len(self._labels) > 1:
            raise ConfigError("classes= serves one label. Store several labels as numbers.")

    def _decode(
        self, memory: Recycler, scratch: Recycler, requests: list[Request], rows: int
    ) -> dict[str, Any]:
        others: dict[tuple[str, ...], list[np.ndarray]] = {key: [] for key in self._others}

        def parts() -> Iterator[tuple[Encoded, np.ndarray]]:
            for piece, wanted, places in requests:
                columns, blame = piece.load(wanted), partial(_blame, piece, wanted)
                for key, (name, convert) in self._others.items():
                    with blaming(blame, name):
                        others[key].append(convert(columns[name]))
                yield self._features.encode(columns, blame, scratch), places

        fields = self._features.assemble(parts(), rows, memory)
        places = np.concatenate([places for _, _, places in requests])
        for (key, *inner), arrays in others.items():
            values = join(arrays)
            placed = np.empty_like(values)
            placed[places] = values
            fields[key] = {**fields.get(key, {}), inner[0]: placed} if inner else placed
        return fields


def _blame(piece: Piece, rows: np.ndarray | None, row: int, name: str, cause: str) -> DataError:
    return piece.file.error(piece.first + (row if rows is None else int(rows[row])), name, cause)


def _names(option: str, names: Any) -> list[str]:
    if isinstance(names, set | frozenset):
        raise ConfigError(f"{option} needs a list: a set has another order in every process.")
    many = isinstance(names, Iterable) and not isinstance(names, str)
    listed = [str(name) for name in (names if many else [] if names is None else [names])]
    for name, count in Counter(listed).items():
        if count > 1:
            raise ConfigError(f"{name!r} is named twice in {option}. Name it once.")
    return listed


def _check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ConfigError(f"{option} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _check_separator(sample: Records, name: str) -> None:
    """Refuse lists that would each pass for one value, as they are split by something else."""

    def plain(column: pa.Array) -> list[str]:
        stored = cells.is_list(cells.decoded(column).type)
        return [""] * len(column) if stored else cells.validated(column).to_pylist()

    texts = [text.strip() for part in sample.map(name, plain) for text in part]
    if not any("|" in text or text.startswith("[") for text in texts):
        for pattern in (r"[,;^\x02]", r"\s"):
            for row, text in enumerate(texts):
                if found := re.search(pattern, text):
                    raise sample.error(
                        row,
                        name,
                        f"{text!r:.80} could be one value or several. Pass list_separator="
                        f"{found[0]!r} to split it there, or list_separator='|' if it is one.",
                    )
