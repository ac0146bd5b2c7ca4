"""A DataFrame that is used as an array, whose columns a model knows only by their places."""

from typing import Any


def columns_of(value: Any) -> list[str]:
    """The names of a DataFrame's columns. Anything else has none."""
    is_frame = hasattr(value, "dtypes") and hasattr(value, "columns")
    return [str(name) for name in value.columns] if is_frame else []


def reordering(own: list[str], learned: list[str]) -> list[int]:
    """The place in `own` of each `learned` column, if those are the same in another order."""
    is_shuffled = own != learned and sorted(own) == sorted(learned) and len(set(own)) == len(own)
    return [own.index(name) for name in learned] if is_shuffled else []
