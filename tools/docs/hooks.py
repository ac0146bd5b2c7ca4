"""MkDocs hooks that lay the site out like the repository, so that one link serves both."""

import re
from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["LICENSE", "examples/**/*.py", "examples/**/*.toml"]


def on_files(files, config):
    """The theme's files, all pages under their paths from the root, and a page for each example."""
    site = Files(file for file in files if file.src_dir != config.docs_dir)
    paths = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*"), ROOT / "tools/docs/site.css"]
    for path in filter(Path.is_file, paths):
        site.append(File(_name(path), str(ROOT), config.site_dir, config.use_directory_urls))
    for path in _sources():
        language = path.suffix[1:] or "text"
        text = f"# {_name(path)}\n\n````{language}\n{path.read_text('utf-8')}````\n"
        site.append(File.generated(config, f"{_name(path)}.md", content=text))
    return site


def on_page_markdown(markdown, page, **_):
    folder, sources = (ROOT / page.file.src_uri).parent, set(_sources())

    def link(found):
        return f"]({found[1]}.md)" if (folder / found[1]).resolve() in sources else found[0]

    def row(found):  # GitHub needs a bar escaped even in code, where MkDocs would show that
        return re.sub("`[^`]*`", lambda span: span[0].replace(r"\|", "|"), found[0])

    return re.sub(r"^\|.*", row, re.sub(r"\]\(([^):#]+)\)", link, markdown), flags=re.M)


def _sources():
    return [path.resolve() for pattern in SOURCES for path in sorted(ROOT.glob(pattern))]


def _name(path):
    return path.relative_to(ROOT).as_posix()
