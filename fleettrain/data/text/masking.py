"""Hiding words for a model to guess, as BERT was trained."""

from collections.abc import Iterable

import numpy as np

from fleettrain.data.text.tokenizer import Tokenizer
from fleettrain.errors import ConfigError

PADDING = -100  # the label that the loss and the metrics leave out


class Masker:
    """Chooses a `share` of each row's tokens. It masks 80% of those, and swaps 10% for others."""

    def __init__(self, share: float, tokenizer: Tokenizer) -> None:
        if isinstance(share, bool) or not isinstance(share, float | int) or not 0 < share <= 1:
            raise ConfigError(f"mask= is the share of tokens to hide, such as 0.15, not {share!r}")
        if (mask := tokenizer.id_of("mask")) is None:
            raise ConfigError(
                f"mask= needs a token [MASK] or <mask>, and {tokenizer.name} has none. "
                "Use the tokenizer of a model that has one"
            )
        self._share, self._mask = share, mask
        self._is_word = np.ones(tokenizer.size, bool)
        self._is_word[tokenizer.special_ids()] = False
        self._words = np.flatnonzero(self._is_word)

    def hide(
        self, ids: np.ndarray, real: np.ndarray, generators: Iterable[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Change `ids`, each row with its own generator. Return the places, and what they held."""
        chosen = []
        for row, candidates, rng in zip(ids, real & self._is_word[ids], generators, strict=True):
            count = max(1, int(candidates.sum() * self._share + rng.random()))
            places = np.sort(rng.permutation(np.flatnonzero(candidates))[:count])
            chosen.append((places, row[places]))
            draws, others = rng.random(len(places)), rng.choice(self._words, len(places))
            row[places] = np.where(
                draws < 0.8, self._mask, np.where(draws < 0.9, others, row[places])
            )
        shape = len(ids), max(1, *(len(places) for places, _ in chosen))
        positions, labels = np.full(shape, -1, np.int64), np.full(shape, PADDING, np.int64)
        for row, (places, hidden) in enumerate(chosen):
            positions[row, : len(places)], labels[row, : len(places)] = places, hidden
        return positions, labels
