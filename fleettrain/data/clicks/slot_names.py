"""Telling a wrong slot name from a rare slot. Any line may lack a slot, so no line can tell."""

import difflib
import re
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice

from fleettrain.data.files import BOM, TextFile
from fleettrain.errors import DataError, suggest
from fleettrain.utils.log import say

_BLOCK_BYTES = 1 << 20
_QUIET_BLOCKS = 256  # a search that takes more says what it is doing
_SUGGESTION_BLOCKS = 8
_TO_SPACES = bytes.maketrans(b"\t\r\n", b"   ")


class SlotNames:
    """The names that occur in some slot text.

    Every rank searches the same files, so all reach one verdict without talking to each other.
    """

    def __init__(
        self, files: Sequence[TextFile], first_rows: Iterable[bytes], name_first: bool
    ) -> None:
        self._files, self._name_first = files, name_first
        #: The names that are known to occur.
        self.seen = self._names_in(first_rows)

    def require(self, names: Iterable[str], asked: Iterable[str]) -> None:
        """Read on until each of `names` has occurred, and raise if one never does."""
        missing = [name for name in names if name not in self.seen]
        if not missing:
            return
        token = b" %b:" if self._name_first else b":%b "
        with closing(self._blocks()) as blocks:
            for number, text in enumerate(blocks):
                self.seen.update(name for name in missing if token % name.encode() in text)
                missing = [name for name in missing if name not in self.seen]
                if not missing:
                    return
                if number == _QUIET_BLOCKS:
                    hint = _hint(missing[0], self.seen.difference(asked))
                    say(f"still searching the data for slot {missing[0]!r}. {hint}")
        with closing(self._blocks()) as blocks:
            unused = self._names_in(islice(blocks, _SUGGESTION_BLOCKS)).difference(asked)
        files = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
        others = f" (nor {', '.join(map(repr, missing[1:]))})"[:200] if missing[1:] else ""
        raise DataError(
            f"{self._files[0].path}{files}: no row has slot {missing[0]!r}{others}. "
            f"{_hint(missing[0], unused)} If the name is right, list it in optional=."
        )

    def looks_misspelt(self, name: str, asked: Iterable[str]) -> bool:
        """Whether the data holds a similar name that nobody asked for."""
        if name in self.seen:
            return False
        digits = re.findall(r"\d+", name)  # "feature_12" is no slip for "feature_13"
        unused = [n for n in self.seen.difference(asked) if re.findall(r"\d+", n) == digits]
        return bool(difflib.get_close_matches(name.lower(), map(str.lower, unused), 1, 0.75))

    def _blocks(self) -> Generator[bytes, None, None]:
        """All the text, with a space on both sides of every token."""
        for file in self._files:
            with closing(file.blocks(_BLOCK_BYTES)) as blocks:
                for _, text in blocks:
                    yield b" %b " % text.replace(BOM, b" ").translate(_TO_SPACES)

    def _names_in(self, texts: Iterable[bytes]) -> set[str]:
        tokens = (token for text in texts for token in text.split() if b":" in token)
        names = {token.split(b":")[not self._name_first] for token in tokens}
        return {name.decode(errors="replace") for name in names}


def _hint(name: str, unused: set[str]) -> str:
    return suggest(name, unused)[:300] if unused else "Every other name is in use."
