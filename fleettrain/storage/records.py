"""The lists of a checkpoint that grow with the run, as JSON Lines in an array.

In the manifest, each save would encode, check and parse all of them again.
"""

import copy
import json
from contextlib import suppress
from typing import Any

import numpy as np

from fleettrain.utils import tree as trees

KEY = "earlier_records"
_GROWING = ("progress/history", "run/finished", "learned")
_INLINE_BYTES = 2048  # a short list stays in the manifest, where people can read it


class Records:
    """Moves those lists out of one run's checkpoints, and encodes each entry only once."""

    def __init__(self) -> None:
        self._lines = {path: _Lines() for path in _GROWING}

    def moved_out(self, tree: Any) -> Any:
        """`tree`, with the entries of its long lists under `KEY`."""
        moved = {}
        for path, lines in self._lines.items():
            if entries := _find(tree, path):
                text, count = lines.of(entries)
                if len(text) > _INLINE_BYTES:
                    moved[path] = np.frombuffer(text, np.uint8)
                    tree = _replaced(tree, path, entries[count:])
        return {**tree, KEY: moved} if moved else tree


def moved_back(tree: Any) -> Any:
    """Undo `Records.moved_out`."""
    for path, text in tree.pop(KEY, {}).items() if isinstance(tree, dict) else ():
        entries = [trees.join(json.loads(line), {}) for line in text.tobytes().splitlines()]
        tree = _replaced(tree, path, entries + _find(tree, path))
    return tree


class _Lines:
    def __init__(self) -> None:
        self._entries: list[Any] = []
        self._lines: list[bytes] = []

    def of(self, entries: list[Any]) -> tuple[bytes, int]:
        """The text of `entries` up to the first that holds an array, and how many those are."""
        known = self._unchanged(entries)
        del self._entries[known:], self._lines[known:]
        for entry in entries[known:]:
            structure, arrays = trees.split(entry)
            if arrays:
                break
            self._entries.append(copy.copy(entry))
            self._lines.append(json.dumps(structure).encode())
        return b"\n".join(self._lines), len(self._lines)

    def _unchanged(self, entries: list[Any]) -> int:
        """How many of the first entries are as they were. A hook may still add to the last."""
        for count in len(self._entries), len(self._entries[:-1]):
            with suppress(ValueError):  # an array has taken a number's place
                if entries[:count] == self._entries[:count]:
                    return count
        return 0


def _find(tree: Any, path: str) -> Any:
    for key in path.split("/"):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _replaced(tree: Any, path: str, value: Any) -> Any:
    key, _, rest = path.partition("/")
    return {**tree, key: _replaced(tree[key], rest, value) if rest else value}
