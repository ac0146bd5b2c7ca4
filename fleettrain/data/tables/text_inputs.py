"""Raw texts as the inputs of a trained model, for serving. Nothing here imports Paddle."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fleettrain.data.tables.table import Records
from fleettrain.data.tables.typed_files import InMemory
from fleettrain.data.text.encoded import Tokenized
from fleettrain.data.text.tokenizer import Tokenizer
from fleettrain.errors import DataError


class TextRequest:
    """The texts of one request, tokenized as `Texts` does it.

    Attributes:
        inputs: the padded arrays, by the keys of that reader's batches.
    """

    def __init__(self, rows: Any, description: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        columns, words = description["text"], description["words"]
        table = InMemory(_as_table(rows, columns, words))
        if table.header:
            table.select(columns)
        if not table.count():
            raise DataError("the request has no texts. Give one or more")
        records = Records(table.pieces())
        found = [records.lists(name) if words else records.text(name) for name in columns]
        paired = len(columns) == 2
        texts = list(zip(*found, strict=True)) if paired else found[0]
        self._tokens = tokens = Tokenized(
            [texts], tokenizer, description["max_length"], paired, words
        )
        self._word_counts = [len(row) for row in texts] if description["tags"] else None
        inputs = tokens.inputs(np.arange(len(texts)), description["padding_id"])
        self.inputs = {"token_type_ids": np.zeros_like(inputs["input_ids"]), **inputs}

    def answer(self, output: Any) -> Any:
        """The model's output, for a tagger with a row for each word in place of each token."""
        if isinstance(output, dict):
            return {name: self.answer(each) for name, each in output.items()}
        if self._word_counts is None or output.shape[:2] != self.inputs["input_ids"].shape:
            return output
        return self._tokens.by_word(output, self._word_counts)


def _as_table(rows: Any, columns: list[str], words: bool) -> Any:
    """Bare texts, pairs and lists of words get their columns' names."""
    if isinstance(rows, str):
        rows = [rows]
    elif isinstance(rows, Mapping):
        return [rows] if isinstance(rows.get(columns[0], ()), str | None) else rows
    elif getattr(rows, "ndim", None) == 1:  # an array, or a column of a DataFrame
        rows = rows.tolist()
    if not isinstance(rows, Sequence) or any(isinstance(row, Mapping) for row in rows):
        return rows
    if len(columns) == 1:
        if not words and any(np.ndim(row) for row in rows):
            raise DataError("this model takes one text a row. Give a list of strings")
        return {columns[0]: rows}
    if not all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
        raise DataError(f"this model takes pairs of texts. Give a list of {tuple(columns)}")
    return [dict(zip(columns, row, strict=True)) for row in rows]
