"""The manual's code. A block whose first line names a file, as `# train.py` does, is that file."""

import re
import runpy
import sys
from unittest import mock

from tests import jobs

DOCS = jobs.ROOT / "docs"
PAGES = sorted([*jobs.ROOT.glob("README*.md"), *DOCS.rglob("*.md")])
_BLOCK = re.compile(r"^```(python|yaml)\n(?:# (\w+\.(?:py|yml))\n)?(.*?)^```", re.M | re.S)


def files_of(page):
    return {name: text for _, name, text in _BLOCK.findall(page.read_text("utf-8")) if name}


def code_of(page):
    """The other `python` blocks, as one script."""
    blocks = _BLOCK.findall(page.read_text("utf-8"))
    return "\n".join(text for language, name, text in blocks if language == "python" and not name)


def run(script, *flags):
    """Run a script in this process, which spares importing Paddle, and return its variables."""
    with mock.patch.object(sys, "argv", [script, *map(str, flags)]):
        return runpy.run_path(script, run_name="__main__")
