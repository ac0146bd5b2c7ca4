"""The data that a run has learned, so that a day which is run again is not learned twice."""

from typing import Any

from fleettrain.data.identity import difference

REMEMBERED = 1000  # calls of fit
_HOW_IT_IS_READ = ("the columns", "the slots")  # with one more slot, a day is the same day

Entry = dict[str, Any]


def entry(call: dict[str, Any], progress: dict[str, Any]) -> Entry:
    """What to remember of a call of `fit`, from its record and from where it stood at its end."""
    steps, limit = progress["step"] - progress["first_step"], call["limits"]["max_steps"]
    return {
        "data": {k: v for k, v in call["data"].items() if k not in _HOW_IT_IS_READ},
        "seed": call["seed"],
        "steps": [progress["first_step"] + 1, progress["step"]],
        "cut_short": progress["epoch_step"] > 0 and steps != limit,
        "results": progress["history"][-1:],
    }


def added(entries: list[Entry], new: Entry) -> list[Entry]:
    first, last = new["steps"]
    return [*entries, new][-REMEMBERED:] if first <= last else entries


def find(entries: list[Entry], data: dict[str, Any], seed: int) -> Entry | None:
    """The latest call on the same data with the same seed."""
    for each in reversed(entries):
        # Data of another kind, or a stream that cannot be sampled, differs in nothing.
        known = {k for k, v in each["data"].items() if v is not None and data.get(k) is not None}
        telling = known - {"rows", "one_shot", "the label's column", "the label's slot"}
        if telling and each["seed"] == seed and difference(each["data"], data) is None:
            return each
    return None
