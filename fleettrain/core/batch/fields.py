"""What each field of a batch is: an input, a label, the sample weight, or unused."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from numbers import Integral
from typing import Any

import paddle
from paddle.static import InputSpec

from fleettrain.core.batch import by_place
from fleettrain.core.batch.by_name import by_name
from fleettrain.core.batch.forward import Forward
from fleettrain.core.batch.roles import (
    LABEL_KEYS,
    WEIGHT_KEY,
    Key,
    Roles,
    WholeBatch,
    as_dict,
    is_numeric,
)
from fleettrain.core.batch.seen import SeenInputs
from fleettrain.core.batch.step_calls import watch_forward
from fleettrain.errors import ConfigError, DataError
from fleettrain.utils.patching import patched


def layout_of(batch: Any) -> Any:
    """A key that batches with the same fields share."""
    if isinstance(batch, (tuple, list)):
        return (type(batch),) if hasattr(batch, "_fields") else len(batch)
    return tuple(batch)


class Fields:
    """Decides the roles, once for each layout of batch, and keeps a record of those in training.

    Args:
        model: whose `forward` takes the inputs.
        labels: a key, a list of keys, or how many fields end a tuple. None leaves it to the rules
            in docs/batches.md.
    """

    def __init__(self, model: paddle.nn.Layer, labels: str | Sequence[str] | int | None) -> None:
        self._keys: list[Key] | None = None
        self._count: int | None = None
        if isinstance(labels, (list, tuple)) and all(isinstance(s, InputSpec) for s in labels):
            labels = len(labels)  # as `paddle.Model` takes them
        if isinstance(labels, Integral) and not isinstance(labels, bool) and labels >= 0:
            self._count, self._keys = int(labels), None if labels else []
        elif labels is not None:
            keys = list(labels) if isinstance(labels, (list, tuple)) else [labels]
            if not all(isinstance(key, str) for key in keys) or len(set(keys)) < len(keys):
                raise ConfigError(
                    "labels= takes a key, a list of distinct keys, or how many fields end a tuple, "
                    f"not {labels!r}"
                )
            self._count, self._keys = len(keys), keys
        self._model, self._has_step = model, hasattr(model, "training_step")
        self.forward = Forward(model)
        self.seen = SeenInputs()
        #: Why the inputs of a model with a `training_step` are not known, if they are not.
        self.doubt: str | None = None
        self._record: Roles | None = None
        self._widths: list[bool | None] = []
        self._trained = False
        self._labelled: dict[Any, Roles | None] = {}

    def labelled(self, batch: Any, training: bool) -> Roles | None:
        """The roles in a batch to train on or to evaluate.

        None where a `training_step` gets the batch, and they cannot be told.
        """
        layout = layout_of(batch), training
        if layout not in self._labelled:
            try:
                self._labelled[layout] = self._to_train(batch) if training else self._decide(batch)
            except DataError as error:
                if not self._has_step:
                    raise
                self._labelled[layout], self.doubt = None, str(error)
        roles = self._labelled[layout]
        if training or not self._trained:  # validation data may lack fields that training has
            if roles is not self._record:
                self._record = roles
                self._widths = [] if not roles or roles.named else by_place.widths(batch)
            self._trained = training
        return roles

    def to_predict(self, batch: Any, labelled: bool | None) -> Roles:
        """The roles in a batch to predict from. `labelled` is the reader's word, if it has one."""
        if hasattr(self._model, "predict_step"):
            return WholeBatch([], False)
        return self._decide(batch, labelled, predicting=True)

    def to_export(self, inputs: Any) -> Roles:
        """The roles in a batch of nothing but `forward`'s inputs."""
        return self._decide(inputs, False, predicting=True)

    def to_change(self, batch: Any) -> Roles:
        """The roles in a training batch, for a callback, before any `training_step` has seen it."""
        roles = None if self._has_step else self.labelled(batch, training=True)
        return roles or self._decide(batch)

    def is_new(self, batch: Any, training: bool) -> bool:
        """Whether `labelled` has yet to see a batch of this layout."""
        return (layout_of(batch), training) not in self._labelled

    @contextmanager
    def watching_step(self, batch: Any, training: bool) -> Iterator[None]:
        """Learn the inputs from what a `training_step` in the block gives to `forward`."""
        with watch_forward(self._model, self.forward, batch, self._keys) as found:
            yield
        if found:
            self._labelled[layout_of(batch), training] = found[0]

    def describe(self, batch: Any) -> str:
        """A line for the summary: the roles of the fields of a training batch."""
        # A `training_step` gets the whole batch, and (input, label) speaks for itself.
        roles = None if self._has_step or batch is None else self.labelled(batch, training=True)
        if not roles or (not roles.named and len(roles.keys) == 2 and roles.labels):
            return ""
        groups = {
            "inputs": roles.inputs,
            "labels": roles.labels,
            "weight": [WEIGHT_KEY] * roles.weighted,
            "unused": roles.unused,
        }
        name = str if roles.named else "field {}".format
        return "; ".join(f"{role} {', '.join(map(name, ks))}" for role, ks in groups.items() if ks)

    def state_dict(self) -> dict[str, Any]:
        """The roles and the input shapes that data has shown, as plain values for a save."""
        return {**self.record(), "seen": self.seen.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back `state_dict`. It is empty for a save that did not record the roles."""
        self.seen.load_state_dict(state_dict.get("seen"))
        self.adopt(state_dict)

    def record(self) -> dict[str, Any]:
        """The roles that labelled data has shown, as plain values. Empty if it has shown none."""
        if self._record is None:
            return {}
        return {"roles": asdict(self._record), "widths": self._widths, "trained": self._trained}

    def adopt(self, record: dict[str, Any]) -> None:
        """Take over the `record` of another process, unless it disagrees with this script."""
        if "roles" not in record or record["roles"] == self.record().get("roles"):
            return
        roles = Roles(**record["roles"])
        if roles.named:
            fits = self._keys is None or roles.labels == self._keys
        else:
            fits = self._count in (None, len(roles.labels))
            fits = fits and len(self.forward.required) <= len(roles.args) <= self.forward.capacity
        if fits:
            self._record, self._widths, self._trained = roles, record["widths"], record["trained"]
            self._labelled = {}

    def _to_train(self, batch: Any) -> Roles:
        """A record may be another script's, so it must not overrule this one without a word."""
        recorded = self._decide(batch)
        with patched(self, "_record", None):
            try:
                own = self._decide(batch)
            except DataError:
                return recorded
        if own.labels != recorded.labels and not self._has_step:
            ways = [roles.labels if roles.named else len(roles.labels) for roles in (recorded, own)]
            raise DataError(
                f"the model was trained with labels={ways[0]}, but this batch reads as "
                f"labels={ways[1]}. Pass the one that you mean to the Trainer"
            )
        return own

    def _decide(self, batch: Any, labelled: bool | None = True, predicting: bool = False) -> Roles:
        if not self.forward.exists:
            raise DataError(f"{type(self._model).__name__} has no forward. Give it one")
        if isinstance(batch, Mapping):
            return self._by_name(batch, labelled, predicting)
        if hasattr(batch, "_fields"):
            return self._by_either(batch, labelled, predicting)
        if self._keys and not predicting:
            raise DataError(
                f"labels= names the keys {self._keys}, but the batch is a tuple. Give how many "
                f"labels end it instead: labels={self._count}"
            )
        return self._by_place(batch, labelled, predicting)

    def _by_name(self, batch: Mapping[Key, Any], labelled: bool | None, predicting: bool) -> Roles:
        if self._count and not self._keys and not predicting:
            raise DataError(
                f"labels={self._count} counts the fields of a tuple, but the batch is a dict with "
                f"the keys {list(batch)}. Give the label's key in labels="
            )
        record = self._record if self._record and self._record.named else None
        keys = [] if labelled is False and self._keys is None else self._keys
        return by_name(batch, self.forward, keys, record, not (predicting or self._has_step))

    def _by_place(self, batch: Sequence[Any], labelled: bool | None, predicting: bool) -> Roles:
        count, record = len(batch), self._record
        if labelled is False:
            return by_place.first_fields(count, count, self.forward)
        if labelled and not (self._has_step and count <= max(len(self.forward.required), 1)):
            # `labels=0` lets a script predict from bare inputs, and a reader may still add a label.
            stated = (self._count or None) if predicting else self._count
            return by_place.labelled_by_place(count, self.forward, stated, record)
        if predicting and record and count <= len(record.keys):
            by_place.check_widths(batch, self.forward, self._widths)
        return by_place.unknown_by_place(count, self.forward, self._count, record)

    def _by_either(self, batch: Any, labelled: bool | None, predicting: bool) -> Roles:
        """A named tuple goes by name, or by place if its names say nothing against that."""
        names, fields = list(batch._fields), as_dict(batch)
        placed = None
        if not self._keys and not (self._record and self._record.named) and WEIGHT_KEY not in names:
            with suppress(DataError):
                placed = self._by_place(batch, labelled, predicting)
        if placed:
            inputs, labels = names[: len(placed.args)], names[len(placed.args) :]
            slots = dict(zip(self.forward.positional, inputs, strict=False))
            misplaced = any(slots.get(name) != name for name in self.forward.names if name in names)
            if misplaced or (set(LABEL_KEYS) & set(names) and not set(LABEL_KEYS) & set(labels)):
                placed = None
        try:
            named = self._by_name(fields, labelled, predicting)
        except DataError:
            if placed is None:
                raise
            return placed
        if placed is None or named.inputs == inputs:
            return named
        if not any(is_numeric(fields[name]) for name in inputs if name not in named.inputs):
            return placed if named.whole and len(inputs) == len(names) - 1 else named
        raise DataError(
            f"by their names, the inputs of {self.forward} are {named.inputs}, and by their places "
            f"{inputs}. Give labels= the label's name to go by name, or a number to go by place"
        )
