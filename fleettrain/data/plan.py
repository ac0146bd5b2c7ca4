"""The contract between the trainer and any source of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fleettrain.core import seeding


class Batch(NamedTuple):
    """This rank's share of one global batch, which is one micro-batch of a step.

    Attributes:
        data: a tuple or dict of arrays. None without rows, for which there is `EMPTY`.
        rows: how many rows that is.
    """

    data: Any
    rows: int


EMPTY = Batch(None, 0)
#: `np.empty(shape, dtype)`, in the memory from which a device is fed.
Allocate = Callable[[tuple[int, ...], Any], np.ndarray]


@dataclass(frozen=True)
class Plan:
    """How to read one epoch.

    The epoch is one sequence of rows, whose order depends on `shuffle`, `seed` and `epoch` alone.
    From `start` on it is cut into batches of `global_batch_size` rows, of which only the last may
    be short, and each rank takes its `share` of every batch. So the world size never changes which
    rows meet in a batch, and a position in the epoch is one number.

    Attributes:
        global_batch_size: the rows of one batch, over all ranks.
        rank: this process's number, from 0.
        world_size: the number of ranks.
        shuffle: whether to shuffle the rows.
        seed: the Trainer's seed.
        epoch: the epoch's number, from 0. It is 0 for evaluation and prediction.
        start: the rows of this epoch that earlier batches took.
        training: whether the rows are for training, and so may be augmented.
    """

    global_batch_size: int
    rank: int = 0
    world_size: int = 1
    shuffle: bool = False
    seed: int = 0
    epoch: int = 0
    start: int = 0
    training: bool = False

    def share(self, rows: int) -> slice:
        """This rank's part of a batch of `rows` rows. Low ranks take the remainder."""
        each, extra = divmod(rows, self.world_size)
        first = self.rank * each + min(self.rank, extra)
        return slice(first, first + each + (self.rank < extra))

    def rng(self, *key: int) -> np.random.Generator:
        """A generator that depends only on the seed, the epoch, `training` and `key`."""
        entropy = self.seed if self.training else (self.seed, seeding.EVALUATION)
        return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(self.epoch, *key)))

    def seed_globals(self, use: int, *key: int) -> None:
        """Seed the global generators as `rng` is seeded. `use` is `seeding.ROW` or `ORDER`."""
        uses = (use,) if self.training else (seeding.EVALUATION, use)
        seeding.seed_all(*uses, self.seed, self.epoch, *key)


class Reader(ABC):
    """A source of rows that batches and shards itself. A subclass needs only `batches`.

    Example:
        from fleettrain.data.plan import EMPTY, Batch, Reader

        class Squares(Reader):
            def batches(self, plan):
                order = plan.rng().permutation(100) if plan.shuffle else np.arange(100)
                for first in range(plan.start, 100, plan.global_batch_size):
                    rows = order[first : first + plan.global_batch_size]
                    x = rows[plan.share(len(rows)), None] / 100
                    yield Batch((x, x**2), len(x)) if len(x) else EMPTY
    """

    #: Whether the last field is a label. None leaves `predict` to tell from the model.
    labelled: bool | None = None
    #: Rows per process, where the source has its own setting, as a DataLoader does.
    batch_size: int | None = None
    #: The keys of a dict batch that written predictions carry along, such as the rows' ids.
    keep: Sequence[str] = ()

    @abstractmethod
    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        """Yield this rank's share of every batch of `plan`: `EMPTY` where that has no rows.

        The trainer wraps the arrays without copying, so they must not be reused. It may close the
        generator at any point, which must release its threads and files.
        """

    def _device_batches(self, plan: Plan, allocate: Allocate) -> Generator[Batch, None, None]:
        """`batches`, for the feed of a device alone, which also takes `Pixels` for a field."""
        return self.batches(plan)

    def count(self) -> int | None:
        """The number of rows in an epoch, if that is known without reading them."""
        return None

    def row_names(self) -> dict[str, Sequence[Any]]:
        """Columns that name every row, in the unshuffled order, for written predictions."""
        return {}

    def vocabulary(self) -> dict[str, Any]:
        """What later data must match, such as class numbers, as plain values. Saves keep it."""
        return {}

    def follow(self, vocabulary: dict[str, Any]) -> None:  # noqa: B027
        """Adopt the `vocabulary` of the training data, which may be another kind of reader's."""

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        """`follow`, for data that an earlier run goes on with, and which may bring a new task."""
        self.follow(vocabulary)

    def fingerprint(self) -> dict[str, Any] | None:
        """Plain values by name that tell this data from other data, wherever it is kept.

        Checkpoints and ranks compare the names that both sides have. With None, checkpoints
        compare `count` and the first batch.
        """
        return None

    def check_epoch(self) -> None:  # noqa: B027
        """Called on every rank once `batches` is closed, to refuse what the ranks have read."""
