"""Which fields of a batch a `training_step` gives to `forward`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.core.batch.forward import Forward
from fleettrain.core.batch.roles import LABEL_KEYS, WEIGHT_KEY, Key, Roles, as_dict, is_numeric
from fleettrain.utils.patching import patched_forward


@contextmanager
def watch_forward(
    model: paddle.nn.Layer, forward: Forward, batch: Any, labels: list[Key] | None
) -> Iterator[list[Roles]]:
    """Give a list that afterwards holds the roles, if all calls of `forward` in the block agree."""
    named = isinstance(batch, Mapping) or hasattr(batch, "_fields")
    fields = dict(as_dict(batch) if named else enumerate(batch))  # the step may change the batch
    calls: list[Roles | None] = []

    def watched(_: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(forward.positional, args, strict=False), **kwargs)
        if len(args) > len(forward.positional):  # into *args
            calls.append(None if named or kwargs else _of_tuple(fields, list(args)))
        elif not named:
            calls.append(_of_tuple(fields, _in_order(forward, _tensors(given, forward))))
        else:
            calls.append(_of_dict(fields, _tensors(given, forward), forward, labels))
        return stock(*args, **kwargs)

    found: list[Roles] = []
    with patched_forward(model, watched):
        yield found
    if calls and calls[0] and calls.count(calls[0]) == len(calls):
        found.append(calls[0])


def _tensors(given: dict[str, Any], forward: Forward) -> dict[str, Any]:
    """The arguments that hold data, apart from a label that `forward` can do without."""
    return {
        name: value
        for name, value in given.items()
        if name in forward.required or (is_numeric(value) and name not in LABEL_KEYS)
    }


def _in_order(forward: Forward, given: dict[str, Any]) -> list[Any]:
    names = forward.positional[: len(given)]
    return [given[name] for name in names] if set(names) == set(given) else []


def _source(fields: dict[Key, Any], value: Any) -> Key | None:
    return next((key for key, field in fields.items() if field is value), None)


def _of_tuple(fields: dict[Key, Any], values: list[Any]) -> Roles | None:
    sources = [_source(fields, value) for value in values]
    if None in sources:  # the step has worked on them first, so only their number is known
        if len(values) > len(fields) or any(s not in (None, i) for i, s in enumerate(sources)):
            return None
        sources = list(range(len(values)))
    labels = [place for place in fields if place not in sources]
    return Roles(list(fields), False, sources, labels=labels) if sources else None


def _of_dict(
    fields: dict[Key, Any], given: dict[str, Any], forward: Forward, labels: list[Key] | None
) -> Roles | None:
    sources = {name: _source(fields, value) for name, value in given.items()}
    if labels is None:
        needed = [sources.get(name) for name in forward.required]
        labels = [key for key in LABEL_KEYS if key not in needed]
    if not sources or None in sources.values() or forward.positional_only:
        return None
    kwargs = {n: key for n, key in sources.items() if key not in labels or n in forward.required}
    labels = [key for key in labels if key in fields and key != WEIGHT_KEY]
    return Roles(list(fields), True, kwargs=kwargs, labels=labels)
