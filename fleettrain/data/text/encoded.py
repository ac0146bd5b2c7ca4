"""The tokens of all rows, end to end."""

import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fleettrain.data.text.tokenizer import Tokenizer
from fleettrain.errors import ConfigError


class Tokenized:
    """Tokenizes texts, pairs of texts, or lists of words, and pads any rows of them.

    Args:
        chunks: the rows, a few thousand at a time, as the tokenizer's results are large.

    Attributes:
        ids: of every token.
        types: in pairs, the text that each token is from.
        words: in lists of words, the number of the word that each token starts, and else -1.
        cut, longest: how many rows had more than `max_length` tokens, and the most in any.
    """

    def __init__(
        self,
        chunks: Iterable[Sequence[Any]],
        tokenizer: Tokenizer,
        max_length: int | None,
        paired: bool,
        split: bool,
    ) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length or sys.maxsize
        least = len(tokenizer.encode([("", "") if paired else ""])[0].ids) + 1 + paired
        if self._max_length < least:
            raise ConfigError(f"max_length must be {least} or more, to leave room for any text")
        self.cut = self.longest = 0
        lengths, ids, notes = [], [], []
        for chunk in chunks:
            rows = self._of_words(chunk) if split else self._of_texts(chunk, paired)
            lengths.append(np.array([len(row) for row, _ in rows], np.int64))
            ids.append(np.fromiter(chain.from_iterable(row for row, _ in rows), np.int32))
            if paired or split:
                notes.append(np.fromiter(chain.from_iterable(row for _, row in rows), np.int32))
        self.lengths, self.ids = np.concatenate(lengths), np.concatenate(ids)
        self.starts = self.lengths.cumsum() - self.lengths
        self.types = np.concatenate(notes) if paired else None
        self.words = np.concatenate(notes) if split else None

    def _is_long(self, length: int) -> bool:
        self.cut += length > self._max_length
        self.longest = max(self.longest, length)
        return length > self._max_length

    def _of_texts(self, chunk: Sequence[Any], paired: bool) -> list[tuple[list[int], Any]]:
        """The ids of each row, and the types of a pair's."""
        rows = self._tokenizer.encode(chunk)
        if long := [n for n, row in enumerate(rows) if self._is_long(len(row))]:
            shortened = self._tokenizer.encode([chunk[n] for n in long], self._max_length)
            for n, row in zip(long, shortened, strict=True):
                rows[n] = row
        return [(row.ids, paired and row.type_ids) for row in rows]

    def _of_words(self, chunk: Sequence[list[str]]) -> list[tuple[list[int], list[int]]]:
        """The ids of each row, and the word that each starts."""
        distinct = list(dict.fromkeys(chain.from_iterable(chunk)))
        pieces = dict(zip(distinct, self._tokenizer.encode_words(distinct), strict=True))
        (before, after), rows = self._tokenizer.ends, []
        for words in chunk:
            ids, starts = list(before), [-1] * len(before)
            for number, word in enumerate(words):
                ids += pieces[word]
                starts += [-1 if place else number for place in range(len(pieces[word]))]
            kept = self._max_length - len(after) if self._is_long(len(ids) + len(after)) else None
            rows.append((ids[:kept] + after, starts[:kept] + [-1] * len(after)))
        return rows

    def real(self, rows: np.ndarray) -> np.ndarray:
        """[rows, length]: true for a token, and false for padding."""
        lengths = self.lengths[rows]
        return np.arange(lengths.max(initial=1)) < lengths[:, None]

    def padded(self, values: np.ndarray, rows: np.ndarray, padding: int) -> np.ndarray:
        """[rows, length] from `values`, which has one for every token."""
        real = self.real(rows)
        result = np.full(real.shape, padding, np.int64)
        result[real] = values[(self.starts[rows, None] + np.arange(real.shape[1]))[real]]
        return result

    def inputs(self, rows: np.ndarray, padding_id: int) -> dict[str, np.ndarray]:
        """What a model takes for `rows`."""
        ids = self.padded(self.ids, rows, padding_id)
        found = {"input_ids": ids, "attention_mask": self.real(rows).astype(np.int64)}
        if self.types is not None:
            found["token_type_ids"] = self.padded(self.types, rows, 0)
        return found

    def by_word(self, scores: Any, word_counts: Iterable[int]) -> list[np.ndarray]:
        """For each row, the scores of each word's first token, or NaN if it has none."""
        assert self.words is not None
        found = []
        for row, count in enumerate(word_counts):
            words = self.words[self.starts[row] :][: self.lengths[row]]
            found.append(np.full((count, *scores[row].shape[1:]), np.nan, np.float32))
            found[-1][words[words >= 0]] = scores[row][np.flatnonzero(words >= 0)]
        return found
