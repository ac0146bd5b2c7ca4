"""The roles of the fields in one layout of batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fleettrain.utils import tree

LABEL_KEYS = ("label", "labels", "target", "targets", "y")
WEIGHT_KEY = "sample_weight"

Key = Any  # of a dict, or a place in a tuple


@dataclass
class Roles:
    """Which fields go where.

    Attributes:
        keys: all fields of the batch.
        named: whether those are names, and not places.
        args, kwargs: the fields that `forward` gets by position, and by the name of its argument.
        whole: whether `args` go together, as one dict.
        labels: the fields that the loss gets.
    """

    keys: list[Key]
    named: bool
    args: list[Key] = field(default_factory=list)
    kwargs: dict[str, Key] = field(default_factory=dict)
    whole: bool = False
    labels: list[Key] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs = [key for key in self.keys if key in self.args or key in self.kwargs.values()]
        self.weighted = WEIGHT_KEY in self.keys

    @property
    def unused(self) -> list[Key]:
        """The fields that neither `forward` nor the loss gets."""
        return [key for key in self.keys if key not in (*self.inputs, *self.labels, WEIGHT_KEY)]

    def without(self, keys: list[Key]) -> "Roles":
        """The same roles, but `keys` are no inputs."""
        kwargs = {name: key for name, key in self.kwargs.items() if key not in keys}
        return replace(self, args=[key for key in self.args if key not in keys], kwargs=kwargs)

    def select(self, batch: Any) -> Any:
        """The inputs alone: a dict, or a tuple in the order of `forward`'s arguments."""
        if self.named:
            return {key: batch[key] for key in self.inputs}
        return tuple([batch[place] for place in self.args])

    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of `forward`, from what `select` gave."""
        if not self.named:
            return inputs, {}
        kwargs = {name: inputs[key] for name, key in self.kwargs.items()}
        if self.whole:
            return ({key: inputs[key] for key in self.args},), kwargs
        return tuple([inputs[key] for key in self.args]), kwargs

    def label(self, batch: Any) -> Any:
        """The one label, or else a dict or a tuple of them."""
        if len(self.labels) == 1:
            return batch[self.labels[0]]
        if self.named and self.labels:
            return {key: batch[key] for key in self.labels}
        return tuple([batch[place] for place in self.labels])


class WholeBatch(Roles):
    """The roles under a `predict_step`, which gets the batch as it is."""

    def select(self, batch: Any) -> Any:
        return batch


def is_numeric(value: Any) -> bool:
    """Whether a field holds any tensor, and not only text or other objects."""
    return any(
        hasattr(leaf, "dtype") and getattr(leaf.dtype, "kind", "f") in "biufc"
        for leaf in tree.leaves(value)
    )


def as_dict(batch: Any) -> Mapping[Key, Any]:
    """A dict as it is, and a named tuple by its names."""
    return batch._asdict() if isinstance(batch, tuple) else batch  # type: ignore[attr-defined]
