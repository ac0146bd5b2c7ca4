"""Curves for VisualDL."""

import numbers
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from fleettrain.callbacks.base import Callback
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.state import State
from fleettrain.errors import ConfigError, check_counts
from fleettrain.utils.redact import redact

_FILE = re.compile(r"vdlrecords\.(\d+)\.log")


class VisualDL(Callback):
    """Logs the loss, learning rate and speed every `every_steps`, and the metrics of each epoch.

    Args:
        logdir: a local folder, for one run. After a resume the curves go on from the checkpoint.
        every_steps: the steps between two points.
        histograms: also log the weights after each epoch.
        hparams: logged beside the run's own hyperparameters, with secrets hidden.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        every_steps: int = 10,
        *,
        histograms: bool = False,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        check_counts(every_steps=every_steps)
        if "://" in os.fspath(logdir):
            raise ConfigError("VisualDL's logdir must be a local or mounted folder, not a URL")
        self.logdir, self.every_steps = Path(logdir).expanduser(), every_steps
        self.histograms, self.hparams = histograms, dict(hparams or {})
        self._log: _Log | None = None
        self._mark = {"file": "", "bytes": 0}  # where the curves of this run end

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        if state.step == 0:
            self._mark = {"file": "", "bytes": 0}
        try:
            yield
        finally:
            if self._log:
                self._mark = self._log.mark()
                self._log.file.close()
                self._log = None

    def on_fit_start(self, state: State) -> None:
        if state.is_main and not state.stopping:
            self._log = _Log(self.logdir, self._mark)
            if not self._log.file.tell():
                names = [_tag("epoch", name) for name in state.metric_names]
                self._log.hparams({**state.settings, **self.hparams}, names)

    def on_epoch_start(self, state: State) -> None:
        self._restart_clock()

    @contextmanager
    def around_data(self, state: State) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def on_step_start(self, state: State) -> None:
        self._rate = state.optimizer.get_lr()  # by the step's end, the scheduler has moved on

    def on_step_end(self, state: State) -> None:
        self._rows += state.rows
        self._steps += 1
        if self._log and (state.step % self.every_steps == 0 or state.step == 1):
            values = {
                "train/loss": state.loss,
                "train/learning_rate": self._rate,
                "speed/rows_per_second": self._rows / (time.perf_counter() - self._began),
                "speed/data_wait_ms": 1000 * self._waited / self._steps,
            }
            self._log.scalars(values, state.step)
            self._restart_clock()

    def on_epoch_end(self, state: State) -> None:
        if not self._log:
            return
        values = {
            _tag("epoch", name): value
            for name, value in state.metrics.items()
            if name not in ("epoch", "step") and isinstance(value, numbers.Real)
        }
        for name, weight in state.model.named_parameters() if self.histograms else ():
            self._log.histogram(_tag("weights", name), to_numpy(weight), state.step)
        self._log.scalars(values, state.step)

    def _restart_clock(self) -> None:
        self._began, self._waited, self._rows, self._steps = time.perf_counter(), 0.0, 0, 0

    def state_dict(self) -> dict[str, Any]:
        return self._log.mark() if self._log else self._mark

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._mark = state_dict


class _Log:
    """A VisualDL record file that is cut back to `mark`, and continued from there.

    VisualDL shows only the newest file of a folder, and its `LogWriter` cannot take back the points
    that were logged after a checkpoint.
    """

    def __init__(self, folder: Path, mark: Mapping[str, Any]) -> None:
        from visualdl.component import base_component
        from visualdl.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        found = {m[0]: int(m[1]) for name in os.listdir(folder) if (m := _FILE.fullmatch(name))}
        if mark["file"] in found:
            self.file: IO[bytes] = (folder / mark["file"]).open("r+b")
            self.file.truncate(self.file.seek(_whole_records(self.file, mark["bytes"])))
        else:
            newest = max(int(time.time()), max(found.values(), default=0) + 1)
            self.file = (folder / f"vdlrecords.{newest:010}.log").open("xb")
        self._records, self._writer = base_component, RecordWriter(self.file)

    def mark(self) -> dict[str, Any]:
        self.file.flush()
        return {"file": Path(self.file.name).name, "bytes": self.file.tell()}

    def hparams(self, values: Mapping[str, Any], metrics: list[str]) -> None:
        plain = {
            str(name): value
            if isinstance(value, float) or _is_int64(value)
            else redact(str(value), str(name))
            for name, value in values.items()
            if value is not None
        }
        self._write(self._records.meta_data(walltime=_now()))
        self._write(self._records.hparam(Path(self.file.name).name, plain, metrics, _now()))

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        for tag, value in values.items():
            self._write(self._records.scalar(tag, value, step, _now()))
        self.file.flush()

    def histogram(self, tag: str, array: np.ndarray, step: int) -> None:
        counts, edges = np.histogram(array[np.isfinite(array)].astype(np.float64), bins=30)
        self._write(self._records.histogram(tag, counts, edges, step, _now()))

    def _write(self, record: Any) -> None:
        self._writer.write(record.SerializeToString())


def _whole_records(file: IO[bytes], limit: int) -> int:
    """The end of the last whole record within `limit` bytes. A power cut may have left fewer."""
    limit, end = min(limit, file.seek(0, os.SEEK_END)), 0
    while True:
        file.seek(end)
        size = int.from_bytes(file.read(8), "little")
        if not size or end + 8 + size > limit:
            return end
        end += 8 + size


def _tag(group: str, name: str) -> str:
    return f"{group}/{name}".replace("%", "percent")  # VisualDL reads % as a slash


def _is_int64(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def _now() -> int:
    return round(1000 * time.time())
