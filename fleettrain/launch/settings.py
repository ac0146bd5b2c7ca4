"""Typed access to one section of a job file."""

import re
from collections.abc import Iterable
from typing import Any

from fleettrain.config.yaml_file import check_keys
from fleettrain.errors import ConfigError
from fleettrain.utils.redact import redact


class Settings:
    """A mapping with known keys, in which a key without a value counts as absent."""

    def __init__(self, values: Any, known: Iterable[str] | None, where: str) -> None:
        if not isinstance(values, dict | None):
            raise ConfigError(
                f"{where} must hold `key: value` lines, not {redact(repr(values)):.80}"
            )
        if known is not None:
            check_keys(values or {}, known, where)
        self.values = {key: value for key, value in (values or {}).items() if value is not None}
        self.where = where

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, wanted: str) -> ConfigError:
        """The error for a value that is not what is `wanted`."""
        given = f", not {redact(repr(self.values[key]), str(key)):.80}" if key in self else ""
        return ConfigError(f"{self.where}: {key} must be {wanted}{given}")

    def number(self, key: str, default: int = 0, least: int = 1, most: int = 10_000) -> int:
        """A whole number from `least` to `most`."""
        if key not in self:
            return default
        text = str(self.values[key])
        if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise self.error(key, f"a whole number from {least} to {most}")
        return int(text)

    def text(self, key: str, default: str = "") -> str:
        """Text, or a whole number as text."""
        return self._text(key, self.values.get(key, default))

    def texts(self, key: str) -> list[str]:
        """A list, or a single value as a list of one."""
        values = self.values.get(key, [])
        return [self._text(key, v) for v in (values if isinstance(values, list) else [values])]

    def split(self, key: str) -> tuple[str, ...]:
        """A list, or one text with commas."""
        items = (item.strip() for text in self.texts(key) for item in text.split(","))
        return tuple(item for item in items if item)

    def entries(self, key: str) -> list[Any]:
        """A list of anything."""
        if not isinstance(self.values.get(key, []), list):
            raise self.error(key, "a list")
        return self.values.get(key, [])

    def mapping(self, key: str) -> dict[str, str]:
        """A section of texts."""
        section = Settings(self.values.get(key), None, f"{self.where}: {key}")
        pairs = self.values.get(key, {}).items()
        return {str(name): section._text(name, value) for name, value in pairs}

    def _text(self, key: str, value: Any) -> str:
        # YAML has turned `1.10` into 1.1 and `on` into True, so what was typed is lost.
        if type(value) not in (str, int):
            raise self.error(key, "text in quotes")
        if re.search("[\0\ud800-\udfff]", str(value)):
            raise self.error(key, "printable text")
        return str(value)
