"""From a reader's host arrays to tensors on the device."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import paddle

from fleettrain.compat import cudnn, host_copies
from fleettrain.compat.tensors import view, wrap
from fleettrain.compat.upload import uploader_for
from fleettrain.cpu import tuning
from fleettrain.data.images.pixels import Pixels
from fleettrain.data.plan import Batch, Plan, Reader
from fleettrain.trainer.run import Run
from fleettrain.utils.tree import map_leaves

# Paddle has no such types, and reads uint16 as bfloat16.
_CASTS: dict[Any, type] = {np.dtype(kind): np.int64 for kind in (np.uint16, np.uint32, np.uint64)}


class Feed:
    """The batches of one epoch, for the CPU."""

    def __init__(self, batches: Iterator[Batch], double: bool) -> None:
        self._batches = batches
        self._double = double
        self._casts = _CASTS if double else {**_CASTS, np.dtype(np.float64): np.float32}

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or as many as are left."""
        tuning.follow_load()
        return self._as_tensors(islice(self._batches, count))

    def read_ahead(self, limit: int) -> None:
        """Load and upload another batch while a device is busy, unless `limit` are waiting."""

    def _as_tensors(self, batches: Iterable[Batch]) -> list[Batch]:
        return [Batch(map_leaves(self._tensor, batch.data), batch.rows) for batch in batches]

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            cast = self._casts.get(value.dtype)
            return self._from_array(value.astype(cast) if cast else value)
        if not isinstance(value, paddle.Tensor):
            return value
        narrow = value.dtype == paddle.float64 and not self._double
        return self._placed(value.astype("float32") if narrow else value)

    def _from_array(self, array: np.ndarray) -> paddle.Tensor:
        return wrap(array)

    def _placed(self, value: paddle.Tensor) -> paddle.Tensor:
        return value if value.place.is_cpu_place() else value.cpu()


class DeviceFeed(Feed):
    """The batches of one epoch, for a device other than the CPU.

    Args:
        first_step: is closed when the second step takes its batches.
    """

    def __init__(
        self, batches: Iterator[Batch], double: bool, device: str, first_step: ExitStack
    ) -> None:
        super().__init__(batches, double)
        self._device, self._upload = device, uploader_for(device).upload
        self._first_step, self._begun = first_step, False
        self._ahead: deque[Batch] = deque()
        self._factors: list[paddle.Tensor] = []  # that normalise images

    def take(self, count: int) -> list[Batch]:
        if self._begun:
            self._first_step.close()
        self._begun = True
        ready = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        return ready + self._read(count - len(ready)) if len(ready) < count else ready

    def read_ahead(self, limit: int) -> None:
        # On the calling thread, as a dataset may draw from the global generators.
        if len(self._ahead) < limit:
            self._ahead.extend(self._read(1))

    def _read(self, count: int) -> list[Batch]:
        # Tensors that a dataset makes belong on the host, above all in a forked worker.
        paddle.set_device("cpu")
        try:
            batches = list(islice(self._batches, count))
        finally:
            paddle.set_device(self._device)
        return self._as_tensors(batches)

    def _tensor(self, value: Any) -> Any:
        if not isinstance(value, Pixels):
            return super()._tensor(value)
        self._factors = self._factors or [*map(self._upload, value.scale_and_shift())]
        scale, shift = self._factors
        return self._upload(value.values).astype("float32") * scale + shift

    def _from_array(self, array: np.ndarray) -> paddle.Tensor:
        tensor = self._upload(array)
        if array.dtype.kind in "biu" and array.size:
            host_copies.remember(tensor, array)
        return tensor

    def _placed(self, value: paddle.Tensor) -> paddle.Tensor:
        plain = value.is_dense() and value.stop_gradient and value.dtype != paddle.bfloat16
        if plain and value.place.is_cpu_place():
            return self._from_array(view(value))
        return value.to(self._device)


@dataclass
class Feeder:
    """A reader, and how to cut it into batches."""

    reader: Reader
    global_batch_size: int
    shuffle: bool = False

    @contextmanager
    def feed(self, run: Run, training: bool) -> Iterator[Feed]:
        state = run.state
        plan = Plan(
            self.global_batch_size,
            state.rank,
            state.world_size,
            self.shuffle,
            run.seed,
            state.epoch if training else 0,
            run.position if training else 0,
            training,
        )
        # numpy makes float64 by default, which only a float64 model can take.
        double = any(p.dtype == paddle.float64 for p in state.model.parameters())
        if state.device == "cpu":
            with closing(self.reader.batches(plan)) as batches:
                yield Feed(batches, double)
        else:
            batches = self.reader._device_batches(plan, uploader_for(state.device).empty)
            with closing(batches), ExitStack() as first_step:
                # In one step only, or data of many shapes would be searched for again and again.
                if training and tuning.enabled():
                    first_step.enter_context(cudnn.searching(state.model))
                yield DeviceFeed(batches, double, state.device, first_step)
        self.reader.check_epoch()
