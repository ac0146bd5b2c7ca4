"""Amending the pod with a part of a pod, as `kubectl patch` does."""

from typing import Any

from fleettrain.errors import ConfigError


def patched(old: Any, new: Any, where: str) -> Any:
    """`old` with `new` merged into it.

    Sections merge, and `null` removes a key. An entry of a list merges into the one with the same
    `mountPath` or `name`, or else is added. Anything else replaces what was there.
    """
    if old is not None and isinstance(old, dict | list) and type(new) is not type(old):
        raise ConfigError(f"{where} must be a {'section' if isinstance(old, dict) else 'list'}")
    if isinstance(new, dict):
        merged = dict(old) if isinstance(old, dict) else {}
        for key, value in new.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[str(key)] = patched(merged.get(key), value, f"{where}: {key}")
        return merged
    if isinstance(new, list):
        sections = all(isinstance(entry, dict) for entry in new)
        entries = list(old) if sections and isinstance(old, list) else []
        places = {_identity(entry): place for place, entry in enumerate(entries)}
        for entry in new:
            if _identity(entry) and (place := places.get(_identity(entry))) is not None:
                entries[place] = patched(entries[place], entry, where)
            else:
                entries.append(patched(None, entry, where))
        return entries
    if not isinstance(new, str | int | float):
        raise ConfigError(f"{where} must be text, a number, true or false")
    return new


def _identity(entry: Any) -> str:
    return str(entry.get("mountPath") or entry.get("name") or "") if isinstance(entry, dict) else ""
