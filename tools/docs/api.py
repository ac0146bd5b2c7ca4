"""Write docs/api.md from the docstrings. It reads the source, and imports neither it nor Paddle.

The page is committed, as plain Markdown, so that it can be read without building the site.
"""

import re
import textwrap
from itertools import chain
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[2]
MODULES = ["", ".callbacks", ".data", ".models", ".metrics", ".strategies", ".serving", ".errors"]
# Names without an underscore that only fleettrain or Paddle uses.
INTERNAL = {
    *("Advised", "check_counts", "suggest", "applied", "select", "declare", "sample"),
    *("channels_last_layers", "check_filled", "extra_repr", "salts", "train"),
}
# Types that a script meets as arguments, though the package does not export them.
EXTRA = {".data": ["data.plan.Plan", "data.plan.Batch"], ".models": ["core.recipe.Schedule"]}
TABLES = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}
HEAD = """\
# API

<!-- Written by `make docs` from the docstrings. Edit those, not this file. -->

Every public name, with its arguments. `help(name)` shows the same text. Other pages list
[the methods that your own model may have](steps.md), and the
[environment variables](configuration.md#environment-variables).
"""


def public_names(module):
    """A package's are in its `__all__`, which it may compute, and a module's are its own."""
    for name, member in module.members.items():
        if module.is_init_module:
            if member.is_alias and f'"{name}"' in module.source and not member.is_attribute:
                yield member.final_target
        elif not (member.is_alias or member.is_attribute or name[0] == "_" or name in INTERNAL):
            yield member


def value_of(default, item):
    """A constant's value in place of its name, and "..." for one that stands for "left out"."""
    if not isinstance(default, griffe.ExprName):
        return default
    return (
        "..." if default.name[0] == "_" else item.modules_collection[default.canonical_path].value
    )


def parameters(item):
    """As in the source, without `self` and the annotations."""
    if item.is_class and "NamedTuple" in map(str, item.bases):
        fields = [each for each in item.members.values() if each.is_attribute and each.annotation]
        return [f"{each.name}={each.value}" if each.value else each.name for each in fields]
    found, kinds = [], griffe.ParameterKind
    for each in item.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(word[0] == "*" for word in found):
            found.append("*")
        if each.name not in ("self", "cls"):
            default = f"={value_of(each.default, item)}" if each.default and not stars else ""
            found.append(f"{stars}{each.name}{default}".replace("'", '"'))
    return found


def call(item):
    return item.name if item.is_attribute else f"{item.name}({', '.join(parameters(item))})"


def signature(item):
    """The call, in lines that break only between parameters."""
    words = ", ".join(word.replace(" ", "\0") for word in parameters(item))
    lines = textwrap.wrap(f"{item.name}({words})", 76, subsequent_indent="    ")
    return "\n".join(lines).replace("\0", " ")


def code(text):
    return f"```py\n{text}\n```"


def table(heading, rows):
    cells = [(name, " ".join(text.split()).replace("|", r"\|")) for name, text in rows]
    return "\n".join([f"| {heading} | Meaning |\n|---|---|", *(f"| {n} | {t} |" for n, t in cells)])


def section(title, body):
    if title == "Example":
        return code(re.sub(r"^(>>>|\.\.\.) ?", "", _results_as_comments(body), flags=re.M))
    if title not in TABLES:
        return f"**{title}:** {body}"
    # The options within `**options` are indented, and get rows too.
    _, *parts = re.split(r"^(?: {4})?((?:\**\w+, )*\**\w+): ", body, flags=re.M)
    names = (", ".join(f"`{name}`" for name in part.split(", ")) for part in parts[::2])
    return table(TABLES[title], zip(names, parts[1::2], strict=True))


def _results_as_comments(example):
    return (
        re.sub(r"^(?!>>>|\.\.\.)(?=.)", "# ", example, flags=re.M) if ">>>" in example else example
    )


def markdown(docstring):
    """Google-style sections become tables and code. The prose is Markdown already."""
    return re.sub(
        r"^(\w+):\n((?: {4}.*\n|\n(?= {4}))+)",
        lambda found: section(found[1], textwrap.dedent(found[2]).strip()) + "\n",
        docstring + "\n",
        flags=re.M,
    ).strip()


def members(item, public):
    """A class's documented methods and properties, but for those of a public base class."""
    bases = [base for base in item.mro() if base.path in public]
    if item.path.startswith("fleettrain.metrics."):  # their methods serve only the Trainer
        return []
    return [
        member
        for name, member in (item.members | item.all_members).items()
        if name[0] != "_"
        and name not in INTERNAL
        and member.docstring
        and not any(name in base.all_members for base in bases)
    ]


def describe(item, title, public):
    if not item.docstring:
        raise SystemExit(f"{item.path} is public, so give it a docstring")
    yield title
    if item.path.removeprefix("fleettrain.") in chain(*EXTRA.values()):
        yield f"In `{item.parent.path}`."
    if item.is_function or not re.fullmatch(r"State|Callback|Reader|\w+Error", item.name):
        yield code(signature(item))
    yield markdown(item.docstring.value)
    if item.is_class:
        own = members(item, public)
        long = [each for each in own if re.search(r"^\w+:$", each.docstring.value, re.M)]
        long += [each for each in own if item.name == "Trainer" and each.is_function]
        if short := [each for each in own if each not in long]:
            yield table("Member", [(f"`{call(each)}`", each.docstring.value) for each in short])
        for each in (each for each in own if each in long):
            yield from describe(each, f"#### {item.name}.{each.name}", public)


def page():
    package = griffe.load("fleettrain", search_paths=[ROOT], allow_inspection=False)
    public, index, parts = {}, ["| Module | Names |\n|---|---|"], []
    for suffix in MODULES:
        module = package[suffix[1:]] if suffix else package
        for item in [*public_names(module), *(package[path] for path in EXTRA.get(suffix, []))]:
            public.setdefault(item.path, (module.path, item))
    for module in (f"fleettrain{suffix}" for suffix in MODULES):
        items = [item for home, item in public.values() if home == module]
        items.sort(key=lambda item: (item.name != "Trainer", item.name.lower()))
        links = ", ".join(f"[{item.name}](#{item.name.lower()})" for item in items)
        index.append(f"| `{module}` | {links} |")
        parts.append(f"## {module}")
        for item in items:
            parts += describe(item, f"### {item.name}", public)
    return "\n\n".join([HEAD.strip(), "\n".join(index), *parts]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page(), "utf-8")
