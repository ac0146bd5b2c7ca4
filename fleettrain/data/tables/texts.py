"""Texts in a table, as token ids for `Bert`."""

from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from fleettrain.core.batch.roles import WEIGHT_KEY
from fleettrain.core.hub import say_once
from fleettrain.data.digests import array_signature
from fleettrain.data.files import MAX_LINE_BYTES
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.sampler import ShardSampler
from fleettrain.data.tables import cells
from fleettrain.data.tables.classes import Classes
from fleettrain.data.tables.table import Records, TableFiles, TableSource
from fleettrain.data.text.encoded import Tokenized
from fleettrain.data.text.masking import PADDING, Masker
from fleettrain.data.text.tokenizer import Tokenizer, TokenizerSource
from fleettrain.errors import ConfigError, DataError, check_counts

_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 1 << 20  # the tokenizer takes 100 bytes or more for each
_MANY_UNKNOWN = 0.05


class Texts(Reader):
    """Texts, or pairs of them, and their labels. It tokenizes them once, and keeps the ids.

    A batch is a dict of "input_ids" and "attention_mask", padded to its longest row; for pairs
    "token_type_ids"; with `mask` "masked_positions"; and any "label" and "sample_weight".

    Args:
        source: CSV, TSV, JSON Lines or Parquet, as a file, folder, glob, URL or a list of those; or
            a DataFrame or a dict of columns.
        text: the column of the texts, or two columns for pairs.
        label: the column of the class names or numbers, or with `words` of a tag for each word.
        tokenizer: the model's name on the Hugging Face Hub, its folder, a tokenizer.json, or a
            `tokenizers.Tokenizer`.
        max_length: cut longer rows to this many tokens. Left out, the most that the model takes.
            Of a pair, the longer text is cut first.
        classes: the class names in the order of their numbers. Left out, they are sorted.
        words: whether each text is a list of words, which in plain text white space separates.
            Left out, true for a column of lists.
        mask: the share of tokens to hide, such as 0.15. They are the labels.
        regression: whether the labels are quantities, and not classes.
        weight: the column of each row's weight in the loss and the metrics.
        columns: the names of all columns, for a file without a header.
        quoted: False if quotes in the file are plain text.

    Attributes:
        num_cut: how many rows were longer than `max_length`.

    Example:
        >>> name = "sentence-transformers/all-MiniLM-L6-v2"
        >>> train = Texts("train.csv", text="text", label="category", tokenizer=name)
        >>> model = Bert.from_pretrained(name, num_classes=train.num_classes)
    """

    def __init__(
        self,
        source: TableSource,
        text: str | Sequence[str] = "text",
        label: str | None = None,
        *,
        tokenizer: TokenizerSource,
        max_length: int | None = None,
        classes: Sequence[object] | None = None,
        words: bool | None = None,
        mask: float | None = None,
        regression: bool = False,
        weight: str | None = None,
        columns: Sequence[str] | None = None,
        quoted: bool | None = None,
    ) -> None:
        names: list[Any] = list(text) if isinstance(text, list | tuple) else [text]
        if len(names) not in (1, 2):
            raise ConfigError(f"text= takes one column, or two for pairs, not {text!r}")
        if label is not None and mask is not None:
            raise ConfigError("with mask=, the hidden words are the labels. Leave label= out")
        check_counts(max_length=max_length)
        wanted = [*names, *(name for name in (label, weight) if name is not None)]
        table = TableFiles(source, wanted, columns=columns, quoted=quoted)
        rows, self._name, self._columns = table.read(), str(table), names
        if words is None:
            words = _holds_lists(rows, names[0])
        if words and (len(names) > 1 or regression):
            raise ConfigError("lists of words take one text= column, and tags as their labels")
        texts: list[Any] = rows.lists(names[0]) if words else rows.text(names[0])
        self._word_counts = np.array([len(row) for row in texts]) if words else None

        self.labelled = label is not None or mask is not None
        self._classes: Classes | None = None
        self._numbers: dict[str, np.ndarray] = {}
        if label is not None and regression:
            self._numbers["label"] = _finite(rows, label)[:, None]
        elif label is not None and words:
            self._classes = _tags(rows, label, texts, classes)
        elif label is not None:
            self._classes = _classes(rows, label, classes)
        if weight is not None:
            self._numbers[WEIGHT_KEY] = _finite(rows, weight, least=0)

        self._tokenizer = Tokenizer(tokenizer)
        self._masker = None if mask is None else Masker(mask, self._tokenizer)
        limit = self._tokenizer.max_length
        if max_length and limit and max_length > limit:
            raise ConfigError(
                f"{self._tokenizer.name} takes {limit} tokens. Lower max_length to that"
            )
        self.max_length = max_length or limit
        if paired := len(names) == 2:
            texts = list(zip(texts, rows.text(names[1]), strict=True))
        chunks = _chunks(texts, rows, names[0])
        self._tokens = Tokenized(chunks, self._tokenizer, self.max_length, paired, words)
        self._pad_id, self.num_cut = self._tokenizer.id_of("pad") or 0, self._tokens.cut
        self._report()

    def _report(self) -> None:
        """Say what of the texts the model will not see."""
        tokens, tokenizer = self._tokens, self._tokenizer
        if tokens.cut:
            say_once(
                f"{self._name}: cut {tokens.cut:,} of {len(self):,} rows to {self.max_length} "
                f"tokens. The longest had {tokens.longest:,}"
            )
        unknown = np.count_nonzero(tokens.ids == tokenizer.id_of("unk"))
        if unknown > _MANY_UNKNOWN * len(tokens.ids):
            say_once(
                f"{self._name}: {tokenizer.name} does not know {unknown / len(tokens.ids):.0%} of "
                "the tokens. Choose a model for the language of these texts"
            )

    def __len__(self) -> int:
        return len(self._tokens.lengths)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their numbers."""
        return self._labels().names

    @property
    def num_classes(self) -> int:
        """How many outputs a model needs. That is 1 for a regression."""
        return 1 if "label" in self._numbers else self._labels().count

    def _labels(self) -> Classes:
        if self._classes is None:
            raise ConfigError(f"{self._name} was read without classes. Name their column in label=")
        return self._classes

    def by_word(self, scores: Sequence[np.ndarray] | np.ndarray) -> list[np.ndarray]:
        """From what `predict` gave for each token to [words, classes] for each row.

        A word has the scores of its first token, or NaN if it was cut off or gave no token.
        """
        if self._word_counts is None or len(scores) != len(self):
            raise ConfigError("by_word takes what predict gave for this reader, with words=True")
        return self._tokens.by_word(scores, self._word_counts)

    def count(self) -> int:
        return len(self)

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        for rows in ShardSampler(len(self), plan):
            yield Batch(self._batch(rows, plan), len(rows)) if len(rows) else EMPTY

    def _batch(self, rows: np.ndarray, plan: Plan) -> dict[str, np.ndarray]:
        tokens = self._tokens
        batch = tokens.inputs(rows, self._pad_id)
        ids, real = batch["input_ids"], batch["attention_mask"] > 0
        if self._masker:
            generators = map(plan.rng, rows.tolist())
            batch["masked_positions"], batch["label"] = self._masker.hide(ids, real, generators)
        elif self._classes and tokens.words is not None:
            words = tokens.padded(tokens.words, rows, -1)
            batch["label"] = np.full(ids.shape, PADDING, np.int64)
            tags = (self._first_words[rows, None] + words)[words >= 0]
            batch["label"][words >= 0] = self._classes.numbers[tags]
        elif self._classes:
            batch["label"] = self._classes.numbers[rows]
        return batch | {key: values[rows] for key, values in self._numbers.items()}

    @cached_property
    def _first_words(self) -> np.ndarray:
        """How many words come before each row's."""
        assert self._word_counts is not None
        return self._word_counts.cumsum() - self._word_counts

    def fingerprint(self) -> dict[str, Any]:
        tokens = xxhash.xxh3_64(self._tokens.ids.data)
        tokens.update(self._tokens.lengths.data)
        labels = self._classes.own_numbers if self._classes else self._numbers.get("label")
        weights = self._numbers.get(WEIGHT_KEY)
        return {
            "the tokens of the texts": tokens.hexdigest(),
            "the labels": bool(self._masker) if labels is None else array_signature(labels),
            "the weights": False if weights is None else array_signature(weights),
        }

    def vocabulary(self) -> dict[str, Any]:
        classes = self._classes.vocabulary() if self._classes else {}
        words = self._word_counts is not None
        tags = words and self._classes is not None
        texts = self._tokenizer.for_export(self._columns, self.max_length, words, tags)
        return {**classes, "tokenizer": self._tokenizer.digest, "texts": texts}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        self._check_tokenizer(vocabulary)
        if self._classes:
            self._classes.follow(vocabulary)

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        self._check_tokenizer(vocabulary)
        if self._classes:
            self._classes.follow_in_training(vocabulary)

    def _check_tokenizer(self, vocabulary: dict[str, Any]) -> None:
        if vocabulary.get("tokenizer", self._tokenizer.digest) != self._tokenizer.digest:
            raise DataError(
                f"{self._name} was read with {self._tokenizer.name}, whose ids mean other tokens "
                "than those that the model has learnt. Give tokenizer= the model's own"
            )


def _chunks(texts: list[Any], rows: Records, column: str) -> Iterator[list[Any]]:
    """Texts, pairs or lists of words, as many at a time as the tokenizer should get."""
    start = size = 0
    for row, text in enumerate(texts):
        length = len(text) if isinstance(text, str) else sum(map(len, text))
        if length > MAX_LINE_BYTES:
            cause = f"the text is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. Cut it."
            raise rows.error(row, column, cause)
        size += length
        if size > _CHUNK_CHARACTERS or row + 1 in (start + _CHUNK_ROWS, len(texts)):
            yield texts[start : row + 1]
            start, size = row + 1, 0


def _holds_lists(rows: Records, column: str) -> bool:
    return any(rows.map(column, lambda values: cells.is_list(values.type)))


def _classes(rows: Records, column: str, classes: Sequence[object] | None) -> Classes:
    if _holds_lists(rows, column):
        cause = "a text takes one label. If these are the tags of its words, pass words=True."
        raise rows.error(0, column, cause)

    def error(row: int, cause: str) -> DataError:
        quantities = " For quantities, pass regression=True." * ("no class number" in cause)
        return rows.error(row, column, cause + quantities)

    return Classes(rows.text(column), error, classes)


def _finite(rows: Records, column: str, least: float = -np.inf) -> np.ndarray:
    values = rows.numbers(column).astype(np.float32)
    if (wrong := ~np.isfinite(values) | (values < least)).any():
        fault = "missing or infinite" if least < 0 else "missing, infinite or negative"
        raise rows.error(int(wrong.argmax()), column, f"it is {fault}. Correct or remove the row.")
    return values


def _tags(
    rows: Records, column: str, texts: list[list[str]], classes: Sequence[object] | None
) -> Classes:
    """The tags of all words, end to end."""
    tags = rows.lists(column)
    for row, (own, words) in enumerate(zip(tags, texts, strict=True)):
        if len(own) != len(words):
            cause = f"{len(own)} tags are given for {len(words)} words. Give one for each word, or "
            raise rows.error(row, column, cause + "join the words to label the whole text.")
    ends = np.cumsum([len(own) for own in tags])
    if not ends[-1]:
        raise rows.error(
            0,
            column,
            "neither this row nor any other has a word to tag. Check the column in text=.",
        )

    def error(word: int, cause: str) -> DataError:
        return rows.error(int(np.searchsorted(ends, word, "right")), column, cause)

    return Classes([tag for own in tags for tag in own], error, classes)
