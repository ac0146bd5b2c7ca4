"""The data sets that `fit` validates on."""

import re
from dataclasses import dataclass
from typing import Any

from fleettrain.data.identity import identify
from fleettrain.errors import ConfigError, DataError
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.run import Run
from fleettrain.trainer.types import Data, Metrics


@dataclass(frozen=True)
class Validation:
    """One of several validation sets. Its results are called `val_<name>_<metric>`.

    Args:
        name: letters, digits, "-" and "_".
        data: anything that `fit` takes.
        metrics: as for the Trainer, whose own are the default.

    Example:
        >>> trainer.fit(train, [Validation("news", news), Validation("web", web, ["auc"])])
    """

    name: str
    data: Data
    metrics: Metrics | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w-]+", self.name)):
            raise ConfigError(
                f"a Validation's name takes letters, digits, '-' and '_', not {self.name!r:.80}"
            )


@dataclass
class Evaluation:
    """Data to evaluate, and what to call its results."""

    feeder: Feeder
    metrics: Metrics | None = None
    prefix: str = ""

    def names(self, run: Run) -> list[str]:
        return [self.prefix + name for name in run.new_tracker(self.metrics, training=False).names]

    def check_has_rows(self, run: Run) -> None:
        """On every rank. An empty set would otherwise show only after an epoch."""
        rows = self.feeder.reader.count()
        if rows is None and not identify(self.feeder.reader, run.state.group).get("one_shot"):
            with self.feeder.feed(run, training=False) as feed:
                rows = sum(batch.rows for batch in feed.take(1))
            (rows,) = run.state.group.count(rows)
        if rows == 0:
            raise DataError(
                f"the validation data for {self.prefix}loss has no rows. "
                "Check its path or the split, or leave it out"
            )


def sets_of(val_data: Any) -> list[tuple[Data, Metrics | None, str]]:
    """The data, the metrics and the prefix of each set in `fit`'s argument."""
    sets = val_data if isinstance(val_data, list | tuple) else [val_data]
    named = [each for each in sets if isinstance(each, Validation)]
    if not named:
        return [] if val_data is None else [(val_data, None, "val_")]
    if len(named) < len(sets):
        raise ConfigError("in a list of validation sets, make each one a Validation(name, data)")
    return [(each.data, each.metrics, f"val_{each.name}_") for each in named]
