"""The roles of a dict's fields. They never depend on the order of its keys."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from fleettrain.core.batch.forward import Forward
from fleettrain.core.batch.roles import LABEL_KEYS, WEIGHT_KEY, Key, Roles, is_numeric
from fleettrain.errors import DataError, suggest


def by_name(
    batch: Mapping[Key, Any],
    forward: Forward,
    stated: list[Key] | None,
    record: Roles | None,
    needs_label: bool,
) -> Roles:
    """The roles in `batch`, given the label keys that the script has `stated`, if any."""
    if stated is None and record and record.labels and all(key in batch for key in record.labels):
        stated = record.labels
    if stated is None:
        labels = _usual_labels(batch, forward, record, needs_label)
    else:
        labels = [key for key in stated if key in batch]
        if needs_label and (absent := [key for key in stated if key not in batch]):
            raise DataError(
                f"labels= names {absent[0]!r}, which is not a key of the batch. "
                + suggest(absent[0], map(str, batch))
            )
    args, kwargs, whole = _inputs(batch, forward, labels, record)
    roles = Roles(list(batch), True, args, kwargs, whole, labels)
    idle = [name for name in forward.names[len(args[:1]) :] if name not in kwargs]
    wanted = [name for name in idle if name not in forward.positional_only]
    wanted += sorted(forward.keys_read.difference(batch)) if whole else []
    wanted += [WEIGHT_KEY] if needs_label and not roles.weighted else []
    # These are not taken by their names, and are unused, or go into a whole dict or **kwargs.
    taken = [*forward.names, *forward.keys_read, *labels, *(record.keys if record else ())]
    loose = [key for key in batch if key not in taken and (whole or key not in args)]
    _check_spelling([key for key in loose if key != WEIGHT_KEY], wanted)
    return roles


def _usual_labels(
    batch: Mapping[Key, Any], forward: Forward, record: Roles | None, needed: bool
) -> list[Key]:
    found = [key for key in LABEL_KEYS if key in batch and not (record and key in record.inputs)]
    found = [key for key in found if is_numeric(batch[key])] or found
    taken = [*forward.names, *forward.keys_read]
    # In `forward(x, y)` or `forward(source, target)`, those are inputs if another key is the label.
    found = (
        [key for key in found if key not in taken]
        or [key for key in found if key.startswith("label")]
        or [key for key in found if key not in forward.required]
        or found
    )
    if needed and not found:
        spare = [key for key in batch if key not in (*taken, WEIGHT_KEY)] or list(batch)
        raise DataError(
            f"none of the batch's keys, {list(batch)}, is called {', '.join(LABEL_KEYS)}. Name the "
            f"label, as in Trainer(labels={spare[-1]!r}), or pass labels=0 if the loss needs none"
        )
    rivals = found
    if len(found) == 1 and found[0] in taken and not found[0].startswith("label"):
        # To predict, it matters only whether `forward` gets the key.
        if not needed and found[0] not in (*forward.required, *forward.keys_read):
            raise DataError(
                f"{found[0]!r} could be the label, or an input of {forward}. Pass "
                f"labels={found[0]!r} to the Trainer if it is the label, or labels=0 if it is not"
            )
        others = [key for key in batch if key not in (*taken, WEIGHT_KEY)]
        rivals = found + [key for key in others if is_numeric(batch[key])]
    if needed and len(rivals) > 1:
        raise DataError(
            f"the label could be {' or '.join(map(repr, rivals))}. Name it, as in "
            f"Trainer(labels={rivals[0]!r}), or give a list of several keys"
        )
    return found


def _inputs(
    batch: Mapping[Key, Any], forward: Forward, labels: list[Key], record: Roles | None
) -> tuple[list[Key], dict[str, Key], bool]:
    """The `args`, `kwargs` and `whole` of the roles."""
    # A label is an input too only if `forward` cannot do without it, as in a margin loss's head.
    needs = [*forward.required, *forward.keys_read]
    offered = [key for key in batch if key not in labels or key in needs]
    kwargs = {key: key for key in offered if key in forward.names}
    rest = [key for key in offered if key not in kwargs and (key != WEIGHT_KEY or key in needs)]
    first = forward.positional[0] if forward.positional else None

    if first and _takes_whole(batch, forward, [first] if first in kwargs else rest):
        others = {name: key for name, key in kwargs.items() if name != first}
        _check_required(batch, forward, [first, *others])
        return [key for key in offered if key in rest or key == first], others, True
    if record and not record.whole:  # inputs that went under another name in training
        for name, key in [*zip([first], record.args, strict=False), *record.kwargs.items()]:
            if name in forward.names and name not in kwargs and key in rest:
                kwargs[name] = key
                rest.remove(key)
        rest = [key for key in rest if key not in record.unused]
    if not kwargs and (first or forward.any_args):
        lone = [key for key in rest if is_numeric(batch[key])] or rest
        if len(lone) == 1 and len(forward.required) <= 1:
            _check_spelling(lone, forward.names[1:])
            _check_required(batch, forward, [first])
            return lone, {}, False
        if len(lone) > 1 and forward.names == [first] and not forward.any_args:
            return rest, {}, True
    _check_required(batch, forward, list(kwargs))
    if forward.any_keys:
        kwargs.update({key: key for key in rest if isinstance(key, str)})
    if not kwargs:
        raise DataError(
            f"{forward} takes none of the batch's keys, {list(batch)}. A dict goes by name: call "
            "the inputs after the arguments of forward, or give a tuple to pass them in order"
        )
    # Forward hooks see only the arguments that go by position.
    leading = forward.positional_only or (
        [first] if first and kwargs.get(first, first) != first else []
    )
    return [kwargs.pop(name) for name in leading if name in kwargs], kwargs, False


def _takes_whole(batch: Mapping[Key, Any], forward: Forward, candidates: list[Key]) -> bool:
    """Whether the dict that `forward` reads is the batch, and not a dict inside it."""
    nested = [key for key in candidates if isinstance(batch[key], Mapping)]
    inner = len(nested) == 1 and not any(is_numeric(batch[k]) for k in {*candidates} - {*nested})
    return not forward.keys_read.isdisjoint(batch) or (forward.takes_dict and not inner)


def _check_required(batch: Mapping[Key, Any], forward: Forward, given: list[Any]) -> None:
    for name in forward.required:
        if name not in given:
            spare = [str(key) for key in batch if key not in given]
            near = difflib.get_close_matches(name, spare, n=1)
            raise DataError(
                f"{forward} needs {name!r}, but the batch's keys are {list(batch)}. "
                + (f"Did you mean {name!r} for {near[0]!r}? " if near else "")
                + "A dict goes by name: rename the key, or give a tuple to pass fields in order"
            )


def _check_spelling(keys: list[Key], names: list[str]) -> None:
    for key in keys:
        for name in names:
            if _resembles(str(key), name):
                raise DataError(
                    f"nothing takes the batch's key {key!r}. Did you mean {name!r}? Rename the "
                    "key, or leave it out of the data"
                )


def _resembles(key: str, name: str) -> bool:
    """Whether `key` looks meant for `name`: `masks`, `maks` or `attn_mask`, but not `task`."""
    ours, theirs = (re.findall(r"[^\W_]+", text.lower()) for text in (key, name))
    one, other = "".join(ours), "".join(theirs)
    if min(len(one), len(other)) < 3 or re.findall(r"\d+", one) != re.findall(r"\d+", other):
        return one == other
    if ours[-1] == theirs[-1] == "mask" and 1 in (len(ours), len(theirs)):
        return True
    if one[0] != other[0] or (ours[-1] in ("id", "ids", "name") and ours[:-1] == theirs):
        return False
    shortened = len(ours) == len(theirs) > 1 and all(map(_abbreviates, ours, theirs))
    close = difflib.SequenceMatcher(None, one, other).ratio() >= 0.85
    return shortened or close or sorted(one) == sorted(other)


def _abbreviates(*words: str) -> bool:
    short, long = sorted(words, key=len)
    return re.match(".*".join(map(re.escape, short)), long) is not None
