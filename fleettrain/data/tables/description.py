"""Comparing how two tables become inputs, by their `vocabulary()["inputs"]`."""

from collections.abc import Mapping
from typing import Any


def slots_of(description: Mapping[str, Any]) -> list[str]:
    return [*description["categorical"], *description["lists"]]


def mismatch(trained: Mapping[str, Any], own: Mapping[str, Any], may_grow: bool) -> str | None:
    """Why a model that was trained on one description would misread the other."""
    if (trained["format"], trained["version"]) != (own["format"], own["version"]):
        return "the model was trained on another reader's ids. Read the data as in training."
    for kind, before, now in (
        ("slots", slots_of(trained), slots_of(own)),
        ("numeric columns", trained["numeric"], own["numeric"]),
    ):
        if list(before) != (now[: len(before)] if may_grow else now):
            options = ("categorical", "lists") if kind == "slots" else ("numeric",)
            fix = ", ".join(f"{key}={list(trained[key])!r:.400}" for key in options)
            last = "lists" if kind == "slots" and trained["lists"] else options[0]
            growth = f" New ones go at the end of {last}=." * may_grow
            return (
                f"the {kind} are {now!r:.400}, but the model knows each by its place in training. "
                f"Pass {fix}.{growth}"
            )
    if trained["numeric"] and trained["scale"] != own["scale"]:
        return f"the model was trained with scale={trained['scale']!r}. Pass that."
    if any(trained["share_ids"].get(n, n) != own["share_ids"].get(n, n) for n in slots_of(trained)):
        return f"the model was trained with share_ids={trained['share_ids']!r}. Pass that."
    for name in own["categorical"]:
        if name in trained["lists"]:
            return f"{name!r} was a list in training. Name it in lists=."
    return None
