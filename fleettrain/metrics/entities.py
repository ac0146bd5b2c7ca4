"""The metric by which taggers of named entities are judged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fleettrain.core.loss.scores import Scores
from fleettrain.errors import ConfigError, DataError
from fleettrain.metrics.base import Ratio
from fleettrain.metrics.classes import OfClasses, counted

_BEGINS, _ENDS = "BSU", "ESLU"


class EntityF1(OfClasses, Ratio):
    """F1 over whole entities, each right only if its type, first word and last word are.

    This is the score of CoNLL's script, and of seqeval's default mode.

    Args:
        classes: the tags by their numbers, such as "O", "B-PER" and "I-PER". The schemes IOB, BIO,
            BIOES and BILOU are understood.
        ignore_index, output: as for `Accuracy`.

    Example:
        Trainer(tagger, metrics=[EntityF1(train.classes)])
    """

    name = "entity_f1"

    def __init__(
        self,
        classes: Sequence[str],
        *,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        parts = [str(tag).partition("-") for tag in classes]
        for tag, (prefix, _, kind) in zip(classes, parts, strict=True):
            if prefix not in {"O", "I", *_BEGINS, *_ENDS} or (prefix == "O" and kind):
                raise ConfigError(
                    f"EntityF1 takes tags such as 'O', 'B-PER' and 'I-PER', not {tag!r}. For tags "
                    "that mark no spans, use the metric 'f1'"
                )
        kinds = sorted({kind for *_, kind in parts})
        self._tags = [
            (-1 if prefix == "O" else kinds.index(kind), prefix in _BEGINS, prefix in _ENDS)
            for prefix, _, kind in parts
        ]
        super().__init__(Scores(ignore_index=ignore_index), output)

    def _count(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, scores: Scores
    ) -> None:
        if label.ndim != 2 or classes > len(self._tags):
            raise DataError(
                f"entity_f1 needs labels [rows, length] of its {len(self._tags)} tags, but got "
                f"{list(label.shape)} of {classes}. Give EntityF1 a tag for each output"
            )
        if weights is not None and np.size(weights) != len(label):
            raise DataError("entity_f1 cannot weigh single words. Give one sample_weight a row")
        real = counted(label, scores)
        rows = np.nonzero(real)[0]
        weight = np.ones(len(rows)) if weights is None else np.ravel(weights)[rows]
        guess, truth = (self._entities(each[real], rows) for each in (values, label))
        right = (guess == truth).all(0) & (truth[0] >= 0)
        self._totals += (
            2 * weight[right].sum(),
            sum(weight[e[0] >= 0].sum() for e in (guess, truth)),
        )

    def _count_each(
        self, output: np.ndarray, label: np.ndarray, weights: Any, scores: Scores
    ) -> None:
        """The output is the tags themselves, as a CRF decodes them."""
        if output.dtype.kind == "f":
            raise DataError(
                "entity_f1 needs a score for each tag, or the tags' numbers as integers"
            )
        real = counted(label, scores)
        classes = max(output[real].max(initial=0), label[real].max(initial=0)) + 1
        self._count(output, label, weights, int(classes), scores)

    def _entities(self, tags: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """At each entity's first word, its type and its length. At any other word, -1."""
        kind, begins, ends = np.array(self._tags)[tags.astype(np.int64)].T
        cut = begins > 0
        cut[:1] = True
        cut[1:] |= (ends[:-1] > 0) | (kind[1:] != kind[:-1]) | (rows[1:] != rows[:-1])
        starts, found = np.flatnonzero(cut), np.full((2, len(tags)), -1)
        found[:, starts] = kind[starts], np.diff(starts, append=len(tags))
        return found
