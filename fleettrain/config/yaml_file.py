"""Strict reading of the YAML files that configure training and launching."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from fleettrain.errors import ConfigError, suggest

MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000  # with every alias written out
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)$"
)


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: `1e-8` is one; `12:30:00`, `007` and dates are text."""

    yaml_implicit_resolvers = {
        first: [pair for pair in pairs if pair[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"values are nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_nodes(node)
        return super().construct_document(node)


_Loader.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def _check_nodes(root: yaml.Node) -> None:
    """Refuse repeated keys, and aliases that expand past the limits or contain themselves."""
    waiting, values = [(root, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            seen = set()
            for key in children[::2]:
                if not isinstance(key, yaml.ScalarNode):
                    raise ConstructorError(None, None, "a key must be a name", key.start_mark)
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise ConstructorError(None, None, problem, key.start_mark)
                seen.add(key.value)
        values += len(children)
        if values > MAX_VALUES or depth > MAX_DEPTH:
            raise ValueError(
                f"with its aliases written out it has more than {MAX_VALUES:,} values "
                f"or {MAX_DEPTH} levels"
            )
        waiting += [(child, depth + 1) for child in children]


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the `key: value` settings of a file. An empty file has none."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}. Check the path, and that you may read it"
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB. "
            "Keep long lists in a file of their own"
        )
    try:
        settings = yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = ". YAML takes spaces, not tabs" if "'\\t'" in problem else ""
        raise ConfigError(f"{path}{line}: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text: {error.reason} at position {error.position}. "
            "Save it as UTF-8"
        ) from None
    except (ValueError, LookupError, AttributeError) as error:  # a tag as in `!!bool 3` raises any
        raise ConfigError(
            f"{path} cannot be read: {error}. Write it with plain keys and values"
        ) from None
    if settings is not None and not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, with a space after each colon")
    return settings or {}


def check_keys(mapping: Mapping[Any, Any], known: Iterable[str], where: str) -> None:
    """Refuse a key that is not `known`. `where` names the file or section in the message."""
    names = list(known)
    for key in mapping:
        if key not in names:
            raise ConfigError(f"{where}: unknown key {key!r}. {suggest(str(key), names)}")
