"""One call of `fit`, and what makes a checkpoint belong to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
import xxhash

from fleettrain.compat.loading import loaded
from fleettrain.compat.tensors import view
from fleettrain.data.identity import difference, identify
from fleettrain.distributed.group import Group
from fleettrain.sparse.training.detect import TableLayer, table_digest
from fleettrain.trainer.feed import Feeder

TABLE = "table "  # starts the digest of a sparse table


@dataclass
class FitCall:
    """What the script asked of `fit`."""

    feeder: Feeder
    group: Group
    epochs: int | None
    max_steps: int | None
    seed: int
    first_step: int = 0
    first_epoch: int = 0
    loaded: dict[str, str] = field(default_factory=dict)  # see `loaded_weights`
    started_from: str | None = None  # stands for those that the run's first process had loaded
    optimizers: list[dict[str, Any]] = field(default_factory=list)  # the settings of each
    own_schedule: bool = False  # its schedule spans this call alone, as a model's default does
    _data: dict[str, Any] | None = None

    def identify(self) -> dict[str, Any]:
        """On every rank: what stands for the training data."""
        if self._data is None:
            self._data = identify(self.feeder.reader, self.group)
        return self._data

    def goes_on_from(self, last: "FitCall") -> bool:
        """On every rank: whether a place in an epoch of `last` is the same place in this call's."""
        if self.feeder.shuffle != last.feeder.shuffle or self.identify().get("one_shot"):
            return False
        return difference(last.identify(), self.identify()) is None

    def record(self) -> dict[str, Any]:
        """On every rank: the call as plain values."""
        return {
            "data": self.identify(),
            "seed": self.seed,
            "loaded": combined(self.loaded) or self.started_from,
            "limits": {"epochs": self.epochs, "max_steps": self.max_steps},
            "batch": {"rows": self.feeder.global_batch_size, "ranks": self.group.size},
            "optimizer": self.optimizers if self.optimizers[1:] else self.optimizers[0],
        }


def loaded_weights(model: paddle.nn.Layer) -> dict[str, str]:
    """A digest of each weight that the script has loaded, as it was before any training."""
    own = {parameter.name for parameter in model.parameters()}
    handles = {id(layer.handle) for layer in model.sublayers(True) if isinstance(layer, TableLayer)}
    found = {}
    for path, parameter in model.named_parameters():
        # A copy within the model, as for a teacher network, is as random as its source.
        if (mark := loaded(parameter)) and mark.copy_of not in own:
            if mark.digest is None:
                is_table = id(parameter) in handles
                mark.digest = TABLE + table_digest(model) if is_table else digest(view(parameter))
            found[path] = mark.digest
    return found


def digest(array: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).data)


def combined(digests: Mapping[str, str]) -> str | None:
    return xxhash.xxh3_64_hexdigest(repr(sorted(digests.items())).encode()) if digests else None
