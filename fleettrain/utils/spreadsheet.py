"""Text in CSV files."""

import re

# Spreadsheets drop what cannot be seen, and those for Asian languages take full-width signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\0-\x1f\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_text(text: str) -> str:
    """`text`, after an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
