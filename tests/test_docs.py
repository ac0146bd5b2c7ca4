"""The manual's code runs, its links lead somewhere, and the messages that it quotes exist."""

import ast
import re

import pytest

from tests import jobs, manual


def name_of(page):
    return str(page.relative_to(jobs.ROOT))


@pytest.mark.parametrize("page", list(filter(manual.code_of, manual.PAGES)), ids=name_of)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(manual.code_of(page), "utf-8")
    manual.run("page.py")


@pytest.mark.parametrize("page", manual.PAGES, ids=name_of)
def test_links_lead_to_files(page):
    """`make docs` checks their anchors too."""
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_troubleshooting_page_quotes_real_messages():
    """The first cell of a row quotes a message, with "…" for the parts that vary."""
    modules = (ast.parse(path.read_text("utf-8")) for path in jobs.ROOT.glob("fleettrain/**/*.py"))
    texts = []
    for module in modules:
        nodes = list(ast.walk(module))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        constants = (n for n in nodes if isinstance(n, ast.Constant) and id(n) not in docstrings)
        texts += [node.value for node in constants if isinstance(node.value, str)]
    source = "\0".join(texts)

    page = (manual.DOCS / "troubleshooting.md").read_text("utf-8")
    cells = re.findall(r"^\| (`.*?`) \|", page, re.M)
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    assert len(quotes) > 40
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert [part for part in parts if part not in source] == []
