"""Curves for TensorBoard."""

import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from fleettrain.callbacks.loggers.base import require
from fleettrain.callbacks.loggers.records import RecordLogger
from fleettrain.core.state import State


class TensorBoard(RecordLogger):
    """Logs what `VisualDL` does, under the same tags. It needs the extra `tensorboard`.

    Args:
        logdir: a local folder, for one run. After a resume the curves go on from the checkpoint.
        every_steps: the steps between two points.
        histograms: also log the weights with each entry of the history.
        hparams: logged beside the run's own hyperparameters, with secrets hidden.
    """

    _NAME, _FRAME = ("events.out.tfevents", "fleettrain"), 16

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        every_steps: int | None = 10,
        *,
        histograms: bool = False,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        require("tensorboard")
        super().__init__(logdir, every_steps, histograms=histograms, hparams=hparams)

    def write(self, values: Mapping[str, float], step: int) -> None:
        points = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._event(step=step, summary={"value": points})
        self._file.flush()

    def _begin(self, state: State) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._event(file_version="brain.Event:2")
        # This hides the points of an earlier run in the folder, from this step on.
        self._event(step=state.step, session_log={"status": "START"})
        self._event(step=state.step, summary=hparams_pb(self.settings(state)))

    def _histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        counts, edges = np.histogram(values, bins=30)
        histogram = {
            "min": edges[0],
            "max": edges[-1],
            "num": values.size,
            "sum": values.sum(),
            "sum_squares": values @ values,
            "bucket_limit": edges[1:].tolist(),
            "bucket": counts.tolist(),
        }
        self._event(step=step, summary={"value": [{"tag": tag, "histo": histogram}]})

    def _event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
