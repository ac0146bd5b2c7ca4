"""Logs that are one file of records, which a resume cuts back to its checkpoint."""

import os
import re
import time
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from fleettrain.callbacks.loggers.base import Logger
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.state import State
from fleettrain.errors import ConfigError


class RecordLogger(Logger):
    """The libraries' own writers cannot take back points, so we hold the file and they encode."""

    _NAME: tuple[str, str]  # of a file, before and after its time
    _FRAME: int  # the bytes around each record, of which the first 8 are its length

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        every_steps: int | None = 10,
        *,
        histograms: bool = False,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(every_steps, hparams=hparams)
        self.logdir, self.histograms = local_path(logdir, self), histograms

    @abstractmethod
    def _begin(self, state: State) -> None:
        """Write what starts a file."""

    @abstractmethod
    def _histogram(self, tag: str, values: np.ndarray, step: int) -> None: ...

    def open(self, state: State, mark: Mapping[str, Any]) -> None:
        self.logdir.mkdir(parents=True, exist_ok=True)
        (start, end), names = self._NAME, os.listdir(self.logdir)
        if mark.get("file") in names:
            self._file: IO[bytes] = (self.logdir / mark["file"]).open("r+b")
            self._file.truncate(self._file.seek(self._whole_records(mark["bytes"])))
        else:  # viewers go by the newest name
            times = [int(m[1]) + 1 for n in names if (m := re.match(rf"{start}\.(\d+)\.", n))]
            newest = max([int(time.time()), *times])
            self._file = (self.logdir / f"{start}.{newest:010}.{end}").open("xb")
        if not self._file.tell():
            self._begin(state)

    def write_results(self, state: State) -> None:
        for name, weight in state.model.named_parameters() if self.histograms else ():
            array = to_numpy(weight)
            self._histogram(f"weights/{name}", array[np.isfinite(array)].astype(float), state.step)
        super().write_results(state)

    def mark(self) -> dict[str, Any]:
        self._file.flush()
        return {"file": Path(self._file.name).name, "bytes": self._file.tell()}

    def close(self, error: BaseException | None) -> None:
        self._file.close()
        del self._file

    def _whole_records(self, limit: int) -> int:
        """The end of the last whole record within `limit` bytes. A power cut may leave fewer."""
        limit, end = min(limit, self._file.seek(0, os.SEEK_END)), 0
        while True:
            self._file.seek(end)
            size = int.from_bytes(self._file.read(8), "little")
            if not size or end + self._FRAME + size > limit:
                return end
            end += self._FRAME + size


def local_path(path: str | os.PathLike[str], logger: Logger) -> Path:
    if "://" in os.fspath(path):
        raise ConfigError(f"{type(logger).__name__} needs a local or mounted folder, not a URL")
    return Path(path).expanduser()
