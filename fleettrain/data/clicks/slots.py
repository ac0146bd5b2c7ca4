"""What the two slot formats share: the kinds of slot, their values, and the errors about them."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.data.clicks.lines import END, START
from fleettrain.data.clicks.native import helper, read_digits, read_number
from fleettrain.data.clicks.reader import ParsedLines, TextReader, quote
from fleettrain.data.digests import signature
from fleettrain.errors import ConfigError, DataError

MAX_IDS_PER_SLOT = 100_000
IDS, DENSE, INTEGER_LABEL, FLOAT_LABEL, IGNORED = range(5)
KIND, COLUMN, WIDTH = range(3)  # the columns of a slot table
BAD_VALUE, WRONG_COUNT, TOO_MANY_IDS, BAD_SYNTAX = range(1, 5)

_EXPECTED = {
    IDS: "an id from 0 to 2**64 - 1",
    DENSE: "a finite float32 number",
    INTEGER_LABEL: 'a whole number (pass label_dtype="float32" for other labels)',
    FLOAT_LABEL: "a finite float32 number",
}


class Slot(NamedTuple):
    name: str
    kind: int
    width: int = 1  # how many values a dense slot or label holds


def as_names(slots: Iterable[object]) -> list[str]:
    return slots.split() if isinstance(slots, str) else [str(name) for name in slots]


class SlotReader(TextReader):
    """Reads named slots into `(dense, Ragged(ids, lengths), label)`."""

    #: What ends a value, for quoting it.
    delimiters = b" \t"

    def declare(self, slots: Sequence[Slot]) -> None:
        """Give each slot its place in the batch, in this order."""
        for name, count in Counter(slot.name for slot in slots).items():
            if count > 1:
                raise ConfigError(
                    f"slot {name!r} is named twice. "
                    "Name it once, as the label, an id slot or a dense one"
                )
        self.slots = [slot.name for slot in slots if slot.kind == IDS]
        self.dense = {slot.name: slot.width for slot in slots if slot.kind == DENSE}
        if not self.slots and not self.dense:
            raise ConfigError("Name at least one slot besides the label.")
        self.labelled = any(slot.kind in (INTEGER_LABEL, FLOAT_LABEL) for slot in slots)
        self._declared = slots
        self._table = np.empty((len(slots), 3), np.int64)
        taken: Counter[int] = Counter()
        for row, (_, kind, width) in zip(self._table, slots, strict=True):
            row[:] = kind, taken[kind], width
            taken[kind] += width

    def vocabulary(self) -> dict[str, Any]:
        dense = [[name, int(width)] for name, width in self.dense.items()]  # a dict may be sorted
        inputs = {"format": "slots", "version": 1, "slots": list(self.slots), "dense": dense}
        return {"id slots": list(self.slots), "dense slots": list(self.dense), "inputs": inputs}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        super().follow(vocabulary)
        for kind, own in (("id slots", self.slots), ("dense slots", list(self.dense))):
            trained = list(vocabulary.get(kind, ()))
            for place, name in enumerate(own):
                if name in trained and trained.index(name) != place:
                    raise DataError(
                        f"{self.files[0].path}: {name!r} is number {place} of the {kind}, but was "
                        f"number {trained.index(name)} in training, and the model knows only the "
                        f"place. Give the {kind} in the order {trained!r:.300}."
                    )

    def fingerprint(self) -> dict[str, Any]:
        labels = [slot.name for slot in self._declared if slot.kind in (INTEGER_LABEL, FLOAT_LABEL)]
        features = " ".join(sorted([*self.slots, *self.dense]))
        return {
            **super().fingerprint(),
            "the label's slot": labels,
            "the slots": signature([features]),
        }

    def sample(self, count: int) -> list[bytes]:
        """The first lines of the first file that has any."""
        for file in self.files:
            if head := file.head(count):
                return [line for _, line in head]
        raise self.no_rows()

    def label_slot(self, name: str) -> Slot:
        return Slot(name, INTEGER_LABEL if self.label_dtype == "int64" else FLOAT_LABEL)

    @abstractmethod
    def fill(self, spans: np.ndarray, *outputs: np.ndarray) -> tuple[int, int, int, int]:
        """Run the kernel on dense, ids, lengths and labels.

        Returns a fault, its row, its slot, and its address or the count that was found. Without a
        fault, the last is the number of ids.
        """

    @abstractmethod
    def explain_syntax(self, slot: int, text: str) -> str:
        """Say what is wrong with `text`, which is where a kernel met `BAD_SYNTAX`."""

    def explain_count(self, slot: Slot, count: int) -> str:
        return f"expected {slot.width} value{'s' * (slot.width != 1)}, found {count}"

    def parse(self, spans: np.ndarray) -> ParsedLines:
        count = len(spans)
        dense = np.zeros((count, sum(self.dense.values())), np.float32)
        # An id takes two bytes or more, and pages that are never written cost nothing.
        ids = np.empty(int((spans[:, END] - spans[:, START]).sum()) // 2 + count, np.int64)
        lengths = np.zeros((count, len(self.slots)), np.int64)
        labels = np.empty(count)
        fault, row, slot, detail = self.fill(spans, dense, ids, lengths, labels)
        if fault:
            raise self.bad_line(spans[row], self._explain(fault, spans[row], slot, detail))
        return ParsedLines(dense, Ragged(ids[:detail], lengths), labels)

    def _explain(self, fault: int, span: np.ndarray, number: int, detail: int) -> str:
        if fault == BAD_SYNTAX:
            return self.explain_syntax(number, quote(span, detail, b" \t"))
        slot = self._declared[number]
        if fault == BAD_VALUE:
            cause = f"{quote(span, detail, self.delimiters)} is not {_EXPECTED[slot.kind]}"
        elif fault == WRONG_COUNT:
            cause = self.explain_count(slot, detail)
        else:
            cause = f"{detail:,} ids are more than the limit of {MAX_IDS_PER_SLOT:,}"
        return f"slot {slot.name!r}: {cause}"


@helper
def read_id(at: int, ids: np.ndarray, index: int) -> int:
    """Store the id at `at` and return its end, which is `at` itself if it is no id."""
    value, end = read_digits(at)
    ids[index] = value
    return end


@helper
def read_value(at: int, kind: int) -> tuple[float, int]:
    """Read a dense value or a label. Stays at `at` if there is none."""
    value, end = read_number(at)
    inexact = kind == INTEGER_LABEL and (value != np.floor(value) or abs(value) >= 2.0**53)
    return value, at if math.isnan(value) or inexact else end


def usual_label(usual: list[str], present: Container[str]) -> str | None:
    """The one of the `usual` names for a label that the data has, if it has any."""
    found = [name for name in usual if name in present]
    if len(found) > 1:
        raise ConfigError(f"The slots {found} could each be the label. Name it with label=.")
    return found[0] if found else None
