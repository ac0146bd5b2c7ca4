"""Curves for VisualDL."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fleettrain.callbacks.loggers.records import RecordLogger
from fleettrain.core.state import State


class VisualDL(RecordLogger):
    """Logs the loss, learning rate and speed every `every_steps`, and each entry of the history.

    Args:
        logdir: a local folder, for one run. After a resume the curves go on from the checkpoint.
        every_steps: the steps between two points.
        histograms: also log the weights with each entry.
        hparams: logged beside the run's own hyperparameters, with secrets hidden.
    """

    _NAME, _FRAME = ("vdlrecords", "log"), 8

    def write(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self._record("scalar", _escaped(tag), value, step)
        self._file.flush()

    def _begin(self, state: State) -> None:
        tags = [_escaped(f"epoch/{name}") for name in state.metric_names]
        self._record("meta_data")
        self._record("hparam", Path(self._file.name).name, self.settings(state), tags)

    def _histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        self._record("histogram", _escaped(tag), *np.histogram(values, bins=30), step)

    def _record(self, kind: str, *arguments: Any) -> None:
        from visualdl.component import base_component
        from visualdl.writer.record_writer import RecordWriter

        record = getattr(base_component, kind)(*arguments, walltime=round(1000 * time.time()))
        RecordWriter(self._file).write(record.SerializeToString())


def _escaped(tag: str) -> str:
    return tag.replace("%", "percent")  # VisualDL reads % as a slash
