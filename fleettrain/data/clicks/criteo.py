"""Criteo's click logs: a label, 13 counts and 26 hexadecimal tokens a line."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import int64

from fleettrain.data.clicks.lines import FILE, bounds
from fleettrain.data.clicks.native import QUOTE, SPACE, byte, is_space, kernel, read_number
from fleettrain.data.clicks.reader import BUFFER_BYTES, ParsedLines, TextReader, quote
from fleettrain.data.clicks.tokens import token_id
from fleettrain.data.files import Paths, TextFile
from fleettrain.errors import ConfigError, DataError

COUNTS, TOKENS = 13, 26
# What a column holds is its index here.
NAMES = [f"I{i + 1}" for i in range(COUNTS)] + [f"C{i + 1}" for i in range(TOKENS)] + ["label"]
_LABEL, _IGNORED, _PAST_END = range(COUNTS + TOKENS, COUNTS + TOKENS + 3)
_FEATURES = list(range(_LABEL))
_HEADINGS = {name.lower().encode(): role for role, name in enumerate(NAMES)} | {b"click": _LABEL}
_SAMPLE_LINES = 100
_BAD_FIELD, _TOO_MANY, _TOO_FEW = 1, 2, 3

_HEX = np.array([int(c, 16) if c in "0123456789abcdefABCDEF" else -1 for c in map(chr, range(256))])
_LOG1P = np.log1p(np.arange(1024.0))


class Criteo(TextReader):
    """Reads Criteo's click logs into batches of `(dense, ids, label)`.

    `dense` is float32 [rows, 13]: sign(x) * log(1 + |x|) of each count, and 0 for a missing one.
    `ids` is int64 [rows, 26]: one fixed id for each column and token, the missing token included.

    Args:
        path: a file, folder, glob, fsspec URL or list of those, plain or gzipped.
        buckets: hash the ids into `range(buckets)`, to suit an `nn.Embedding(buckets, dim)`.
        labelled: whether files without a header start with a label. Left out, their rows tell.
        label_dtype: "int64" or "float32".
        buffer_bytes: how much text is held and shuffled at a time.

    Example:
        Trainer(DeepFM(26, 13)).fit(Criteo("days/train"), Criteo("days/test"), batch_size=1024)
    """

    def __init__(
        self,
        path: Paths,
        *,
        buckets: int | None = None,
        labelled: bool | None = None,
        label_dtype: str = "int64",
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        if buckets is not None and not 2 * TOKENS <= buckets < 2**63:
            raise ConfigError(f"buckets must be {2 * TOKENS} or more, two a column, not {buckets}")
        super().__init__(path, label_dtype, buffer_bytes)
        self.buckets = buckets
        layouts = [_layout(file, labelled) for file in self.files]
        self._separators = np.array([ord(separator) for separator, _ in layouts])
        self._roles = np.full((len(layouts), max(len(r) for _, r in layouts) + 1), _PAST_END)
        examples = {}
        for file, row, (_, roles) in zip(self.files, self._roles, layouts, strict=True):
            row[: len(roles)] = roles
            if roles:
                examples[_LABEL in roles] = file.path
        if not examples:
            raise self.no_rows()
        if len(examples) > 1:
            raise DataError(
                f"{examples[True]} has labels and {examples[False]} has none. "
                "Read them with separate readers"
            )
        self.labelled = True in examples

    def vocabulary(self) -> dict[str, Any]:
        buckets = {"buckets": self.buckets and int(self.buckets)}
        return {**buckets, "inputs": {"format": "criteo", "version": 1, **buckets}}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        super().follow(vocabulary)
        if (trained := vocabulary.get("buckets", self.buckets)) != self.buckets:
            raise DataError(
                f"{self.files[0].path}: buckets={self.buckets} gives other ids than those that the "
                f"model was trained on. Pass buckets={trained}."
            )

    def parse(self, spans: np.ndarray) -> ParsedLines:
        count = len(spans)
        rows = ParsedLines(
            np.zeros((count, COUNTS), np.float32),
            np.empty((count, TOKENS), np.int64),
            np.empty(count),
        )
        width = int(self.buckets or 0) // TOKENS
        fault, row, column, at = _parse(spans, self._separators, self._roles, width, *rows)
        if fault:
            raise self.bad_line(spans[row], self._explain(fault, spans[row], column, at))
        return rows

    def _explain(self, fault: int, span: np.ndarray, column: int, at: int) -> str:
        roles = self._roles[span[FILE]]
        if fault != _BAD_FIELD:
            found = f"only {column}" if fault == _TOO_FEW else "more"
            return f"expected {(roles != _PAST_END).sum()} fields, found {found}"
        role = roles[column]
        if role == _IGNORED:
            return f"field {column + 1} has unbalanced quotes"
        wanted = "a whole number" if role < COUNTS else "a token of up to 8 hexadecimal digits"
        text = quote(span, at, bytes([self._separators[span[FILE]]]))
        return f"column {NAMES[role]}: {text} is not {'0 or 1' if role == _LABEL else wanted}"


def _layout(file: TextFile, labelled: bool | None) -> tuple[bytes, list[int]]:
    """A file's separator and what each column holds (nothing, without rows). Skips its header."""
    head = file.head(_SAMPLE_LINES)
    if not head:
        return b"\t", []
    end, first = head[0]
    separator = max(b"\t", b",", b";", b"|", key=first.count)
    rows = [[field.strip(b' \t"').lower() for field in line.split(separator)] for _, line in head]
    if separator not in first:
        raise file.error(
            end - 1,
            "expected Criteo's fields, split by tabs or commas. Read other columns with Tabular",
        )
    _check_end(file, separator)
    names = rows[0]
    if _is_header(names):
        file.first_row = end
        roles = [_HEADINGS.get(name, _IGNORED) for name in names]
        if any(role < _LABEL for role in roles):
            for role, name in enumerate(NAMES):
                if roles.count(role) > 1 or (role not in roles and (role != _LABEL or labelled)):
                    raise file.error(
                        end - 1,
                        f"the header needs one column named {name}. Add it, or use Tabular",
                    )
            return separator, roles
        rows = rows[1:]
    return separator, _leading_columns(rows, labelled) + _FEATURES if rows else []


def _check_end(file: TextFile, separator: bytes) -> None:
    """Refuse a copy that stops inside a token: it would pass for a line with stripped fields."""
    if not file.gzipped:  # gzip has a checksum
        offset, tail = file.block(max(file.size() - 1024, 0), 1024)
        if re.search(rb"(%b+\w{8}){3}%b+[0-9a-f]{1,7}\Z" % ((re.escape(separator),) * 2), tail):
            raise file.error(
                offset + len(tail),
                "the file is cut off in the middle of a token. "
                "Copy it again, or remove its last line",
            )


def _is_header(fields: list[bytes]) -> bool:
    words = sum(bool(re.match(rb"[a-z]*[g-z_]|c\d\d?$", field)) for field in fields)
    # pandas numbers the columns that have no names, which would pass for a row.
    numbered = [field for field in fields if field][: len(_FEATURES)] == [
        b"%d" % i for i in _FEATURES
    ]
    return words > TOKENS or numbered


def _leading_columns(rows: list[list[bytes]], labelled: bool | None) -> list[int]:
    """What precedes the counts. Widths alone cannot tell, as empty last fields may be stripped."""

    def share(tests: Iterable[object]) -> float:
        return sum(map(bool, tests)) / len(rows)

    def matching(column: int, pattern: bytes) -> float:
        return share(re.fullmatch(pattern, b"".join(row[column : column + 1])) for row in rows)

    def wider(width: int) -> bool:
        return share(any(row[width:]) for row in rows) > 0.1

    label, token = rb"[01](\.0*)?", rb"[0-9a-f]{8}"
    if labelled is None:
        labelled = wider(len(_FEATURES)) or (matching(0, label) > 0.5 > matching(COUNTS, token))
    if not labelled:
        return []
    has_id = wider(len(NAMES)) and matching(1, label) > 0.9 > matching(0, label)
    return [_IGNORED, _LABEL] if has_id else [_LABEL]


@kernel
def _parse(
    spans: np.ndarray,
    separators: np.ndarray,
    roles: np.ndarray,
    width: int,
    dense: np.ndarray,
    ids: np.ndarray,
    labels: np.ndarray,
) -> tuple[int, int, int, int]:
    """Fill the outputs. Returns a fault or 0, and its row, column and address."""
    for row in range(len(spans)):
        (at, end), file = bounds(spans, row), spans[row, FILE]
        separator, tokens = separators[file], 0
        for column in range(roles.shape[1]):
            role = roles[file, column]
            if role == _PAST_END:
                break
            if at > end:  # empty fields may be stripped, but not back to before the tokens
                if tokens == 0 or role == _LABEL:
                    return _TOO_FEW, row, column, end
                at = end
            field = at
            while byte(at) == SPACE:
                at += 1
            quoted = byte(at) == QUOTE
            at += quoted
            first, good = at, True
            if COUNTS <= role < _LABEL:
                token = 0
                while _HEX[byte(at)] >= 0:
                    token = token << 4 | _HEX[byte(at)]
                    at += 1
                good = at - first <= 8
                token = token & 0xFFFFFFFF if at > first else -1
                ids[row, role - COUNTS] = token_id(role - COUNTS, token, width)
                tokens += 1
            elif role == _IGNORED:
                while at < end and byte(at) != (QUOTE if quoted else separator):
                    at += 1
            else:
                value, at = read_number(at)
                if role == _LABEL:
                    labels[row] = value
                    good = value == 0 or value == 1
                elif at > first:
                    size = abs(value)
                    good = size == np.floor(size)
                    scaled = _LOG1P[int64(size)] if size < len(_LOG1P) else math.log1p(size)
                    dense[row, role] = -scaled if value < 0 else scaled
            if quoted:
                good &= byte(at) == QUOTE
                at += good
            if byte(at) != separator:
                while is_space(at) and byte(at) != separator:
                    at += 1
                good &= at == end or byte(at) == separator
            if not good:
                return _BAD_FIELD, row, column, field
            at += 1
        while at < end:
            if byte(at) != separator and not is_space(at):
                return _TOO_MANY, row, 0, at
            at += 1
    return 0, 0, 0, 0
