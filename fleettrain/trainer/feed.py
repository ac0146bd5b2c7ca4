"""From a reader's host arrays to tensors on the device."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import wrap
from fleettrain.cpu import tuning
from fleettrain.data.plan import Batch, Plan, Reader
from fleettrain.trainer.run import Run
from fleettrain.utils.tree import map_leaves

# Paddle has no such types, and reads uint16 as bfloat16.
_CASTS: dict[Any, type] = {np.dtype(kind): np.int64 for kind in (np.uint16, np.uint32, np.uint64)}


class Feed:
    """The batches of one epoch."""

    def __init__(self, batches: Iterator[Batch], device: str, double: bool) -> None:
        self._batches = batches
        self._device = device
        self._double = double
        self._casts = _CASTS if double else {**_CASTS, np.dtype(np.float64): np.float32}
        self._ahead: deque[Batch] = deque()

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or as many as are left."""
        if not self._ahead:
            return self._read(count)
        ready = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        return ready + self._read(count - len(ready))

    def read_ahead(self, limit: int) -> None:
        """Load and upload another batch while the device is busy with this one.

        This runs on the calling thread, as a dataset may draw from the global generators.
        """
        if self._device != "cpu" and len(self._ahead) < limit:
            self._ahead.extend(self._read(1))

    def _read(self, count: int) -> list[Batch]:
        if self._device == "cpu":
            tuning.follow_load()
            batches = list(islice(self._batches, count))
        else:
            # Tensors that a dataset makes belong on the host, above all in a forked worker.
            paddle.set_device("cpu")
            try:
                batches = list(islice(self._batches, count))
            finally:
                paddle.set_device(self._device)
        return [Batch(map_leaves(self._tensor, batch.data), batch.rows) for batch in batches]

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            cast = self._casts.get(value.dtype)
            value = wrap(value.astype(cast) if cast else value)
            return value if self._device == "cpu" else self._placed(value)
        if not isinstance(value, paddle.Tensor):
            return value
        narrow = value.dtype == paddle.float64 and not self._double
        return self._placed(value.astype("float32") if narrow else value)

    def _placed(self, value: paddle.Tensor) -> paddle.Tensor:
        if self._device == "cpu":
            return value if value.place.is_cpu_place() else value.cpu()
        if self._device.startswith("gpu:"):
            # From pinned memory, the copy is queued behind the device's work without a wait.
            value = value.pin_memory() if value.place.is_cpu_place() else value
            return value.cuda(int(self._device[4:]), blocking=False)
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
        with closing(self.reader.batches(plan)) as batches:
            yield Feed(batches, state.device, double)
        self.reader.check_epoch()
