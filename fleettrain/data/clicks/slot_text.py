"""PaddleRec's slot text: `name:value` tokens split by spaces, in any order."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any

import numpy as np
from numba import int64, uint64

from fleettrain.data.clicks.lines import END, START, bounds
from fleettrain.data.clicks.native import (
    COLON,
    SPACE,
    byte,
    first_byte,
    helper,
    is_space,
    kernel,
    skip_spaces,
    word,
)
from fleettrain.data.clicks.reader import BUFFER_BYTES
from fleettrain.data.clicks.slot_names import SlotNames
from fleettrain.data.clicks.slots import (
    BAD_SYNTAX,
    BAD_VALUE,
    COLUMN,
    DENSE,
    IDS,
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
from fleettrain.data.files import Paths
from fleettrain.data.plan import Batch, Plan
from fleettrain.errors import ConfigError, suggest

_LABELS = {"name:value": ["click", "label"], "value:name": ["1"]}
_SAMPLE_LINES = 100
_MULTIPLIER = 0x9E3779B97F4A7C15
_SLOT, _LENGTH, _WORDS = range(3)  # the columns of the name index


class SlotText(SlotReader):
    """Reads slot text into batches of `(dense, Ragged(ids, lengths), label)`.

    With only a path, it reads PaddleRec's Criteo layout: `click`, 13 times `dense_feature`, and
    slots 1 to 26. Names that are not asked for are ignored.

    Each slot must occur somewhere in the training data; of a `range`, the first and the last. Other
    data may lack a slot, unless it holds a similar name instead.

    Args:
        path: a file, folder, glob, fsspec URL or list of those, plain or gzipped.
        slots: the names of the id slots, in the order of the columns of `lengths`.
        dense: the float slots: a dict from name to width, or just the names if each has one value.
        label: the label's slot, or None if there is none. "auto" takes "click" or "label", and
            "1" in the "value:name" dialect. The label is never also a feature.
        optional: slots that the data may lack altogether.
        dialect: "name:value" or "value:name".
        label_dtype: "int64" or "float32".
        buffer_bytes: how much text is held and shuffled at a time.

    Example:
        clicks = SlotText("logs/part-*", slots=["user", "history"], dense={"price": 1})
        Trainer(DeepFM(2, 1)).fit(clicks, batch_size=1024)
    """

    def __init__(
        self,
        path: Paths,
        slots: Iterable[str | int] | None = None,
        *,
        dense: Mapping[str, int] | Iterable[str | int] | None = None,
        label: str | int | None = "auto",
        optional: Iterable[str | int] = (),
        dialect: str = "name:value",
        label_dtype: str = "int64",
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        if dialect not in _LABELS:
            raise ConfigError(f"Unknown dialect {dialect!r}. {suggest(dialect, _LABELS)}")
        self.dialect, self._name_first = dialect, dialect == "name:value"
        if slots is None:
            if not self._name_first:
                raise ConfigError('The "value:name" dialect needs slots=, such as range(2, 302).')
            slots, dense = range(1, 27), {"dense_feature": 13} if dense is None else dense
        if not isinstance(dense, Mapping):
            dense = dict.fromkeys(as_names(dense or ()), 1)
        if not all(isinstance(width, int) and width > 0 for width in dense.values()):
            raise ConfigError(f"dense must give each slot a positive width, not {dict(dense)}")
        super().__init__(path, label_dtype, buffer_bytes)
        self._names = SlotNames(self.files, self.sample(_SAMPLE_LINES), self._name_first)
        if label == "auto":
            usual = _LABELS[dialect]
            label = usual_label(usual, self._names.seen) or usual[0]
        labels = [] if label is None else [str(label)]
        declared = [Slot(name, IDS) for name in as_names(slots) if name not in labels]
        declared += [Slot(str(name), DENSE, width) for name, width in dense.items()]
        declared += map(self.label_slot, labels)
        self.declare(declared)
        self.delimiters = b" \t" if self._name_first else b" \t:"
        self._index = _index_names([slot.name for slot in declared])
        self._asked = {slot.name for slot in declared}
        self._check_first_rows()
        excused = as_names(optional)
        for name in excused:
            if name not in self._asked:
                raise ConfigError(f"Unknown slot {name!r}. {suggest(name, self._asked)[:300]}")
        if isinstance(slots, range):  # it may have gaps, and only its ends can be mistyped
            excused += as_names(slots[1:-1])
        self._required = [name for name in [*self.slots, *self.dense] if name not in excused]
        self._trained_on: set[str] = set()

    def _check_first_rows(self) -> None:
        """Refuse another layout or dialect at once, without a search of all the data."""
        seen = self._names.seen
        if seen and seen.isdisjoint([*self.slots, *self.dense]):
            raise next(file for file in self.files if file.head(1)).error(
                0,
                "the first rows hold none of the slots asked for. Read as "
                f"{self.dialect}, they hold {', '.join(sorted(seen)[:10])}. "
                "Set slots=, label= and dialect= to match.",
            )

    def vocabulary(self) -> dict[str, Any]:
        return {**super().vocabulary(), "slots": sorted(self._asked)}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        super().follow(vocabulary)
        self._trained_on = set(vocabulary.get("slots", ()))

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        names = self._required
        if not plan.training:  # a few rows to evaluate or predict may well lack a rare slot
            names = [name for name in names if name not in self._trained_on]
            names = [name for name in names if self._names.looks_misspelt(name, self._asked)]
        self._names.require(names, self._asked)
        return super().batches(plan)

    def fill(self, spans: np.ndarray, *outputs: np.ndarray) -> tuple[int, int, int, int]:
        longest = int((spans[:, END] - spans[:, START]).max())
        scratch = np.empty((2, longest // 2 + 1), np.int64)
        counts = np.empty(len(self._table), np.int64)
        return _parse(spans, self._table, self._index, self._name_first, counts, scratch, *outputs)

    def explain_syntax(self, slot: int, text: str) -> str:
        return f"{text} is not a {self.dialect} token"

    def explain_count(self, slot: Slot, count: int) -> str:
        cause = super().explain_count(slot, count)
        if count or slot.name in self._names.seen:
            return cause
        return f"{cause}. Set label= to the label's slot or to None, and check dialect=."


def _index_names(names: list[str]) -> np.ndarray:
    """An open-addressing table from name to slot, as `_find_slot` reads it."""
    encoded = [name.encode() for name in names]
    words = max(map(len, encoded)) // 8 + 1
    index = np.zeros((16 << len(names).bit_length(), _WORDS + words), np.int64)
    for slot, name in enumerate(encoded):
        if name.split() != [name] or b":" in name:
            raise ConfigError(
                f"slot name {names[slot]!r} is empty, or holds a space or a colon. "
                "Give the name as it stands in the file, without its value"
            )
        parts, mixed = np.frombuffer(name.ljust(8 * words, b"\0"), "<u8"), 0
        for part in parts[: -(-len(name) // 8)].tolist():
            mixed = (mixed ^ part) * _MULTIPLIER % 2**64
        place = (mixed >> 32) * len(index) >> 32
        while index[place, _LENGTH]:
            place = (place + 1) % len(index)
        index[place] = slot, len(name), *parts.view(np.int64)
    return index


@helper
def _word_before(at: int, end: int) -> int:
    return word(at) if end - at >= 8 else word(at) & ~(~uint64(0) << uint64(8 * (end - at)))


@helper
def _find_slot(index: np.ndarray, start: int, end: int) -> int:
    """The slot that the bytes from `start` to `end` name, or -1."""
    mixed = uint64(0)
    for at in range(start, end, 8):
        mixed = (mixed ^ _word_before(at, end)) * uint64(_MULTIPLIER)
    place = int64((mixed >> uint64(32)) * uint64(len(index)) >> uint64(32))
    while index[place, _LENGTH]:
        if index[place, _LENGTH] == end - start:
            same = True
            for at in range(start, end, 8):
                same &= index[place, _WORDS + ((at - start) >> 3)] == int64(_word_before(at, end))
            if same:
                return index[place, _SLOT]
        place = (place + 1) & (len(index) - 1)
    return -1


@helper
def _find_delimiter(at: int) -> int:
    """The next colon, space or control character, eight bytes at a time."""
    ones = uint64(0x0101010101010101)
    while True:
        text = word(at)
        colons = text ^ ones * uint64(COLON)
        found = ((text - ones * uint64(SPACE + 1)) & ~text) | ((colons - ones) & ~colons)
        found &= ones << uint64(7)
        if found:
            return at + first_byte(found)
        at += 8


@kernel
def _parse(
    spans: np.ndarray,
    table: np.ndarray,
    index: np.ndarray,
    name_first: bool,
    counts: np.ndarray,
    scratch: np.ndarray,
    dense: np.ndarray,
    ids: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
) -> tuple[int, int, int, int]:
    total = 0
    for row in range(len(spans)):
        at, end = bounds(spans, row)
        at, found = skip_spaces(at), 0
        for slot in range(len(table)):
            counts[slot] = 0
        while at < end:
            colon = _find_delimiter(at)
            if byte(colon) != COLON:
                return BAD_SYNTAX, row, 0, at
            stop = _find_delimiter(colon + 1)
            while name_first and byte(stop) == COLON:  # a value that is ignored may hold colons
                stop = _find_delimiter(stop + 1)
            if name_first:
                name, name_end, value_at, value_end = at, colon, colon + 1, stop
            else:
                name, name_end, value_at, value_end = colon + 1, stop, at, colon
            if name == name_end or not (is_space(stop) or stop == end):
                return BAD_SYNTAX, row, 0, at
            at = skip_spaces(stop)
            slot = _find_slot(index, name, name_end)
            if slot < 0:
                continue
            kind = table[slot, KIND]
            if kind == IDS:
                scratch[0, found] = slot
                after = read_id(value_at, scratch[1], found)
                found += 1
            else:
                value, after = read_value(value_at, kind)
                if kind != DENSE:
                    labels[row] = value
                elif counts[slot] < table[slot, WIDTH]:
                    dense[row, table[slot, COLUMN] + counts[slot]] = value
            if after != value_end or after == value_at:
                return BAD_VALUE, row, slot, value_at
            counts[slot] += 1
        # A counting sort puts the ids in slot order: each count becomes its slot's next place.
        for slot in range(len(table)):
            kind, count = table[slot, KIND], counts[slot]
            if kind == IDS:
                if count > MAX_IDS_PER_SLOT:
                    return TOO_MANY_IDS, row, slot, count
                lengths[row, table[slot, COLUMN]] = count
                counts[slot] = total
                total += count
            elif count != table[slot, WIDTH] and (count or kind != DENSE):
                return WRONG_COUNT, row, slot, count
        for token in range(found):
            ids[counts[scratch[0, token]]] = scratch[1, token]
            counts[scratch[0, token]] += 1
    return 0, 0, 0, total
