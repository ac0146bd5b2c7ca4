"""What callbacks see of a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import paddle

from fleettrain.core.batch.roles import Roles
from fleettrain.distributed.group import Group
from fleettrain.distributed.role import Role
from fleettrain.errors import CheckpointError, ConfigError

STOP = "stop"
T = TypeVar("T")


class Snapshot(NamedTuple):
    """The whole of a run, filled on the main rank only.

    `tree` is a copy, so it can be written while training goes on. `parts` reads live sparse tables
    piece by piece, so it must be used up before any rank takes another step.
    """

    tree: Any
    parts: Iterator[Any]


class Snapshots(Protocol):
    def snapshot(self) -> Snapshot: ...
    def restore(
        self,
        tree: Any,
        parts: Iterable[Any],
        new_data: str,
        earlier: Callable[[int], Snapshot | None] | None,
    ) -> bool: ...


class Runtime(Protocol):
    """The part of the Trainer that carries out what a callback asks of the state."""

    requested: set[str]
    snapshots: Snapshots | None

    def metrics(self) -> dict[str, Any]: ...
    def log(self, name: str, value: Any) -> None: ...
    def latest_scalars(self) -> dict[str, tuple[int, float]]: ...
    def gradients(self) -> list[paddle.Tensor]: ...
    def gradients_are_finite(self) -> bool: ...
    def on_any_rank(self, flag: bool) -> bool: ...
    def roles(self, batch: Any) -> Roles: ...


class State:
    """The one argument of every hook. It lives as long as its Trainer.

    Steps and epochs count on through resumes and further calls of `fit`.

    Attributes:
        model, optimizers, callbacks: what the Trainer was given, or has made by default.
        optimizer_index: whose turn it is within a step, if the optimizers take turns; else None.
        device: such as "cpu" or "gpu:0".
        settings: the hyperparameters of this call of `fit`.
        rank, world_size, is_main: this process's place in the job.
        group: has `sum`, `gather` and `broadcast` over the ranks. Call them on every rank.
        step, epoch: the updates and the epochs that are done.
        epoch_step, steps_per_epoch: the steps done in this epoch, and its length if that is known.
        epochs: the value of `epoch` at which this call of `fit` ends, if it has one.
        training: whether a forward pass now is for training, and not for evaluation.
        compiled: whether the model runs through `paddle.jit.to_static`, for `compile=True`.
        loss, rows: of the last step, over all ranks.
        batch, batch_index: in `on_batch`, this rank's rows of a micro-batch, which may be
            replaced, and its place in the step.
        backward_loss: in `on_backward_start`, the tensor to differentiate. It may be replaced.
        skipped: whether the last step left the weights as they were.
        history: the results of each epoch of this call of `fit`.
        metric_names: the keys of `metrics` after an epoch, which `monitor=` may name. Append
            those that you add, in `around_fit`.
        requests: what any rank asked for with `request`, before this boundary.
        stopping: whether `fit` ends at this boundary.
        validating: whether this boundary comes just before validation, or within it.
        exception: in `on_exception`, the error that is about to leave `fit`.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: paddle.nn.Layer,
        optimizers: Sequence[paddle.optimizer.Optimizer],
        callbacks: Sequence[object],
        role: Role,
        device: str,
    ) -> None:
        self._runtime = runtime
        self.model, self.callbacks, self.device = model, list(callbacks), device
        self.optimizers = list(optimizers)
        self.optimizer_index: int | None = None
        self.settings: dict[str, Any] = {}
        self.rank, self.world_size, self.is_main = role.rank, role.world_size, role.rank == 0
        self.group = Group()

        self.step = self.epoch = self.epoch_step = 0
        self.steps_per_epoch: int | None = None
        self.epochs: int | None = None

        self.training = self.compiled = self.skipped = self.stopping = self.validating = False
        self.loss, self.rows = float("nan"), 0
        self.batch: Any = None
        self.batch_index = 0
        self.backward_loss: paddle.Tensor = None
        self.history: list[dict[str, Any]] = []
        self.metric_names: list[str] = []
        self.requests: frozenset[str] = frozenset()
        self.exception: BaseException | None = None

    @property
    def optimizer(self) -> paddle.optimizer.Optimizer:
        """The one optimizer, which `around_fit` may replace. None until `fit` has made it."""
        if len(self.optimizers) > 1:
            raise ConfigError(
                f"this run has {len(self.optimizers)} optimizers, so take one from the list "
                "`optimizers`, in place of `optimizer`"
            )
        return next(iter(self.optimizers), None)

    @optimizer.setter
    def optimizer(self, optimizer: paddle.optimizer.Optimizer) -> None:
        self.optimizers = [optimizer]

    @property
    def metrics(self) -> dict[str, Any]:
        """Exact results after an epoch or an evaluation; in between, this rank's running values.

        Reading the running values waits for the device.
        """
        return self._runtime.metrics()

    def log(self, name: str, value: float | paddle.Tensor) -> None:
        """Add a number to `metrics`, and so to the history, the bar, the loggers and `monitor=`.

        It is averaged over the steps and the ranks that log it, and gets `val_` in validation.
        In a hook that sees results, such as `on_epoch_end`, it joins those.
        """
        self._runtime.log(name, value)

    def latest_scalars(self) -> dict[str, tuple[int, float]]:
        """In `on_step_end`, on every rank: each scalar's last step in this epoch, and its value."""
        return self._runtime.latest_scalars()

    def request(self, name: str) -> None:
        """Put `name` in every rank's `requests` at the next boundary. Safe in a signal handler."""
        self._runtime.requested.add(name)

    def stop(self) -> None:
        """End `fit` on all ranks, before the next step."""
        self.request(STOP)

    def batch_roles(self) -> Roles:
        """In `on_batch`: which keys or places of `batch` are its `inputs`, and its `labels`."""
        return self._runtime.roles(self.batch)

    def gradients(self) -> list[paddle.Tensor]:
        """In `on_gradients`: the step's gradients, which may be changed in place."""
        return self._runtime.gradients()

    def gradients_are_finite(self) -> bool:
        """In `on_gradients`, on every rank: whether all their gradients are finite."""
        return self._runtime.gradients_are_finite()

    def on_any_rank(self, flag: bool) -> bool:
        """In `on_gradients`, on every rank: whether `flag` holds on any that shares this update."""
        return self._runtime.on_any_rank(flag)

    def skip_update(self) -> None:
        """In `on_gradients`, on every rank: leave the weights and the learning rate as they are.

        If the optimizers take turns, this holds for the one whose turn it is.
        """
        self.skipped = True

    def on_main(self, action: Callable[[], T]) -> T | None:
        """On every rank: let the main one read or write files. If that fails, every rank raises."""
        try:
            result = action() if self.is_main else None
        except Exception as error:
            self.group.broadcast(str(error))
            raise
        if (failure := self.group.broadcast(None)) is not None:
            raise CheckpointError(f"on rank 0: {failure}")
        return result

    def snapshot(self) -> Snapshot:
        """In `on_boundary`, on every rank: all that is needed to resume from here."""
        return self._snapshots().snapshot()

    def restore(
        self,
        tree: Any,
        parts: Iterable[Any] = (),
        *,
        new_data: Literal["refuse", "continue"] = "refuse",
        earlier: Callable[[int], Snapshot | None] | None = None,
    ) -> bool:
        """In `on_restore`, on every rank: resume from the main rank's snapshot, if it has one.

        Of several snapshots the newest wins. Returns whether this one was taken up.

        Args:
            tree, parts: those of a `Snapshot`. Pass None for a tree on the other ranks.
            new_data: what to do with a snapshot of other data, another seed or other first weights.
            earlier: gives the main rank's snapshot of a step, or None. If `tree` is from a later
                call of `fit`, this call takes the one at its own end, and `stopping` is set.
        """
        return self._snapshots().restore(tree, parts, new_data, earlier)

    def _snapshots(self) -> Snapshots:
        if self._runtime.snapshots is None:
            raise ConfigError("call state.restore in on_restore, and state.snapshot in on_boundary")
        return self._runtime.snapshots
