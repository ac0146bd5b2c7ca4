"""Which output meets which label, where a model has several."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fleettrain.errors import ConfigError, suggest
from fleettrain.utils import tree


class Pair(NamedTuple):
    """The places of an output and of its label, among the leaves of each."""

    output: int
    label: int


def _places(value: Any) -> dict[Any, int]:
    """The first leaf under each key or index."""
    if not isinstance(value, Mapping | tuple | list):
        return {0: 0}
    places, count = {}, 0
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        places[key], count = count, count + len(list(tree.leaves(item)))
    return places


def key_at(output: Any, place: int) -> Any:
    """The key of the output whose first leaf is at `place`."""
    return next(key for key, own in _places(output).items() if own == place)


def in_order_of(output: Any, label: Any) -> Any:
    """A dict of labels in the order of a dict of outputs, so that places agree as keys do."""
    if isinstance(output, Mapping) and isinstance(label, Mapping):
        return {key: label[key] for key in (*output, *label) if key in label}
    return label


def pairs_for(name: str, stated: Any, turn: int | None, output: Any, label: Any) -> dict[str, Pair]:
    """What the metric `name` reads, under the names of its results.

    Args:
        stated: the metric's `output=`.
        turn: its place among equal metrics, if a dict names several of them.
    """
    outputs, labels = _places(output), _places(label)
    if len(labels) == 1:
        pairs = {key: Pair(place, 0) for key, place in outputs.items()}
        own = [key for key in pairs if isinstance(label, Mapping) and key in label]
        pairs = {key: pairs[key] for key in (*own, *pairs)}
    elif len(outputs) == 1 and not isinstance(output, Mapping):
        pairs = {key: Pair(0, place) for key, place in labels.items()}
    else:
        pairs = {key: Pair(place, labels[key]) for key, place in outputs.items() if key in labels}
    if not pairs:
        raise ConfigError(
            f"the metric {name!r} cannot tell which of the outputs {list(outputs)} meets which of "
            f"the labels {list(labels)}. Give both as dicts with the same keys, or both as tuples"
        )
    if stated is not None:
        if stated not in pairs:
            known = suggest(str(stated), map(str, pairs))
            raise ConfigError(f"the metric {name!r} has no output {stated!r}. {known}")
        return {name: pairs[stated]}
    named = [key for key in pairs if isinstance(key, str) and f"_{key}_" in f"_{name}_"]
    if named:
        return {name: pairs[max(named, key=len)]}
    several = len(outputs) > 1 and len(labels) > 1
    if turn is not None and len(pairs) > 1:
        if isinstance(output, Mapping) or turn >= len(pairs):
            raise ConfigError(
                f"the metric {name!r} names none of the outputs {list(pairs)}. Name it after its "
                "output, or state that, as in fleettrain.metrics.Accuracy(output=...)"
            )
        return {name: list(pairs.values())[turn]}
    if isinstance(label, Mapping) and len(pairs) > 1 and len(outputs) == 1:
        raise ConfigError(
            f"the metric {name!r} cannot tell which of the labels {list(labels)} the output "
            "predicts. Name it after that label, or return the output in a dict under its key"
        )
    each = {f"{name}_{key}": pair for key, pair in pairs.items() if several and len(pairs) > 1}
    return {name: next(iter(pairs.values())), **each}
