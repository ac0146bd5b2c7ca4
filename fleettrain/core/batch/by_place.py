"""The roles of a tuple's fields: inputs first, then labels."""

from collections.abc import Sequence
from typing import Any

from fleettrain.core.batch.forward import Forward
from fleettrain.core.batch.roles import Roles
from fleettrain.errors import DataError


def labelled_by_place(
    count: int, forward: Forward, stated: int | None, record: Roles | None
) -> Roles:
    """The roles of `count` fields that end in labels, as many as the script has `stated`."""
    if stated is None and record and not record.named and len(record.keys) == count:
        return record
    if stated is None and count < 2:
        raise DataError(
            "a batch needs inputs and then a label, but this one has one field. Give them as one "
            "tuple, as in fit((x, y)). If the loss needs no label, pass labels=0 to the Trainer"
        )
    inputs = int(min(count - 1, forward.capacity)) if stated is None else count - stated
    if inputs < len(forward.required) <= min(count, forward.capacity):
        raise DataError(
            f"{forward} needs {len(forward.required)} of the batch's {count} fields, which leaves "
            "too few labels. Give a label twice if forward takes it too, as in (x, y, y), or pass "
            "labels=0 if the loss needs none"
        )
    return first_fields(inputs, count, forward)


def unknown_by_place(
    count: int, forward: Forward, stated: int | None, record: Roles | None
) -> Roles:
    """The roles of `count` fields that may or may not end in labels."""
    least = max(len(forward.required), 1)
    if record and not record.named and len(record.keys) == count:
        return record
    if count <= least:
        return first_fields(count, count, forward)
    if record and not record.whole and count <= len({*record.inputs, *record.labels}):
        return first_fields(min(count, len(record.inputs)), count, forward)
    if stated is not None:
        return first_fields(count - stated if count - stated >= least else count, count, forward)
    if count > forward.capacity:
        return labelled_by_place(count, forward, None, None)
    raise DataError(
        f"the last of the batch's {count} fields could be a label, or an input of {forward}. Pass "
        "labels=1 to the Trainer if it is a label, or labels=0 if it is an input"
    )


def first_fields(inputs: int, count: int, forward: Forward) -> Roles:
    """The roles when the first `inputs` of `count` fields go to `forward`."""
    if by_keyword := [name for name in forward.required if name not in forward.positional]:
        raise DataError(f"{forward} takes {by_keyword[0]!r} only by name. Give the data as a dict")
    if (
        not max(len(forward.required), 1)
        <= inputs
        <= max(forward.capacity, len(forward.positional))
    ):
        raise DataError(
            f"{forward} cannot take {max(inputs, 0)} inputs, from a batch of {count} fields. Give "
            "one field for each argument and then the labels, and say how many those are in labels="
        )
    places = list(range(count))
    return Roles(places, False, places[:inputs], labels=places[inputs:])


def widths(batch: Sequence[Any]) -> list[bool | None]:
    """For each field, whether it has several values a row, or just one. None if that is unclear."""
    shapes = [list(getattr(value, "shape", ())) for value in batch]
    return [False if len(s) == 1 else True if max(s[1:], default=0) > 1 else None for s in shapes]


def check_widths(batch: Sequence[Any], forward: Forward, trained: list[bool | None]) -> None:
    """Refuse a tuple with an optional input where training had a label, or the reverse."""
    if len(batch) > forward.capacity:
        return
    for place, pair in enumerate(zip(widths(batch), trained, strict=False)):
        if place >= max(len(forward.required), 1) and set(pair) == {True, False}:
            raise DataError(
                f"field {place} of the batch is not shaped as it was in training, so it could be a "
                f"label, or an input of {forward}. Give the inputs as a dict, by name"
            )
