"""What Paddle's `MultiSlotDataGenerator` writes: for each slot a count, then that many values."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
from numba import int64

from fleettrain.data.clicks.lines import bounds
from fleettrain.data.clicks.native import is_space, kernel, read_digits, skip_spaces
from fleettrain.data.clicks.reader import BUFFER_BYTES
from fleettrain.data.clicks.slots import (
    BAD_SYNTAX,
    BAD_VALUE,
    COLUMN,
    DENSE,
    IDS,
    IGNORED,
    KIND,
    MAX_IDS_PER_SLOT,
    TOO_MANY_IDS,
    WIDTH,
    WRONG_COUNT,
    Slot,
    SlotReader,
    as_names,
    read_id,
    read_value,
    usual_label,
)
from fleettrain.data.files import MAX_LINE_BYTES, Paths
from fleettrain.errors import ConfigError, suggest

_KINDS = {"uint64": IDS, "int64": IDS, "float32": DENSE, "float": DENSE}


class MultiSlot(SlotReader):
    """Reads MultiSlot text into batches of `(dense, Ragged(ids, lengths), label)`.

    Args:
        path: a file, folder, glob, fsspec URL or list of those, plain or gzipped.
        slots: every slot of a line, in order: a dict from name to "uint64" or "float32", or just
            the names if all are uint64. Float slots make up `dense`, so their counts are fixed.
        label: the label's slot, or None if there is none. "auto" takes "label" or "click".
        ignore: slots to leave out of the batch, such as "show".
        label_dtype: "int64" or "float32".
        buffer_bytes: how much text is held and shuffled at a time.

    Example:
        slots = {"show": "uint64", "click": "uint64", "words": "uint64", "rate": "float32"}
        Trainer(DeepFM(1, 1)).fit(MultiSlot("logs", slots, ignore=["show"]))
    """

    def __init__(
        self,
        path: Paths,
        slots: Mapping[str, str] | Iterable[str | int],
        *,
        label: str | int | None = "auto",
        ignore: Iterable[str | int] = (),
        label_dtype: str = "int64",
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        names, ignored = as_names(slots), as_names(ignore)
        types = list(slots.values()) if isinstance(slots, Mapping) else ["uint64"] * len(names)
        if label == "auto":
            label = usual_label(["click", "label"], set(names) - set(ignored))
            if label is None:
                raise ConfigError("Name the label's slot with label=, or pass label=None.")
        labels = [] if label is None else [str(label)]
        for name in labels + ignored:
            if name not in names:
                raise ConfigError(f"Unknown slot {name!r}. {suggest(name, names)}")
        super().__init__(path, label_dtype, buffer_bytes)
        declared = []
        for name, dtype, width in zip(names, types, self._first_counts(len(names)), strict=True):
            if dtype not in _KINDS:
                raise ConfigError(f'slot {name!r} must be "uint64" or "float32", not {dtype!r}')
            kind = IGNORED if name in ignored else _KINDS[dtype]
            slot = Slot(name, kind, width if kind == DENSE else 1)
            declared.append(self.label_slot(name) if name in labels else slot)
        self.declare(declared)

    def _first_counts(self, slots: int) -> list[int]:
        """How many values each slot has in the first row."""
        tokens, counts, at = self.sample(1)[0].split(), [0] * slots, 0
        with suppress(ValueError, IndexError):  # the parser says what is wrong with that row
            for slot in range(slots):
                counts[slot] = min(abs(int(tokens[at])), len(tokens))
                at += 1 + counts[slot]
        return counts

    def fill(self, spans: np.ndarray, *outputs: np.ndarray) -> tuple[int, int, int, int]:
        return _parse(spans, self._table, *outputs)

    def explain_syntax(self, slot: int, text: str) -> str:
        count = len(self._declared)
        if slot == count:
            return f"{text} follows the last of the {count} slots; `slots` must name them all"
        found = "the line ends too early" if text == "''" else f"{text} is not a count of values"
        return f"slot {self._declared[slot].name!r} ({slot + 1} of {count}): {found}"


@kernel
def _parse(
    spans: np.ndarray,
    table: np.ndarray,
    dense: np.ndarray,
    ids: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
) -> tuple[int, int, int, int]:
    total = 0
    for row in range(len(spans)):
        at, end = bounds(spans, row)
        at = skip_spaces(at)
        for slot in range(len(table)):
            kind, column = table[slot, KIND], table[slot, COLUMN]
            digits, after = read_digits(at)
            if after == at or not (is_space(after) or after == end) or digits > MAX_LINE_BYTES:
                return BAD_SYNTAX, row, slot, at
            at, count = skip_spaces(after), int64(digits)
            if kind == IDS:
                if count > MAX_IDS_PER_SLOT:
                    return TOO_MANY_IDS, row, slot, count
                lengths[row, column] = count
            elif kind != IGNORED and count != table[slot, WIDTH]:
                return WRONG_COUNT, row, slot, count
            for index in range(count):
                if at == end:
                    return BAD_SYNTAX, row, slot, at
                if kind == IDS:
                    after = read_id(at, ids, total)
                    total += 1
                elif kind == IGNORED:
                    after = at
                    while after < end and not is_space(after):
                        after += 1
                else:
                    value, after = read_value(at, kind)
                    if kind == DENSE:
                        dense[row, column + index] = value
                    else:
                        labels[row] = value
                if not (is_space(after) or after == end):
                    return BAD_VALUE, row, slot, at
                at = skip_spaces(after)
        if at < end:
            return BAD_SYNTAX, row, len(table), at
    return 0, 0, 0, total
