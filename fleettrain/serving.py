"""Using an export: raw rows as its inputs, scores, and increments. Only scoring imports Paddle."""

import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.data.tables.inputs import RawRows, to_inputs
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.export import increments as chains
from fleettrain.export.files import SUFFIXES, Files

__all__ = ["Export", "apply_increments"]
Location = str | os.PathLike[str]


class Export:
    """What `trainer.export` wrote, in the process that serves it.

    Args:
        path: the path or the URL that `trainer.export` was given.

    Attributes:
        manifest: the contents of the export's YAML file.

    Example:
        >>> export = Export("serving/ctr")
        >>> logits = export.predict([{"price": 9.5, "user": "ann", "item": 7, "tags": ["new"]}])
    """

    def __init__(self, path: Location) -> None:
        self._files = Files(path)
        self.manifest = self._files.manifest()
        self._predictor: Any = None
        self._lock = threading.Lock()

    def inputs(self, rows: RawRows, **others: np.ndarray) -> dict[str, np.ndarray]:
        """The export's inputs by name, as the reader of its training data makes them from `rows`.

        Args:
            rows: a list of dicts, a DataFrame, an Arrow table, a dict of columns, or one row as a
                dict. None is a missing value, and further columns are ignored.
            others: inputs that the reader does not convert, such as columns of `keep`.
        """
        if "raw" not in self.manifest:
            raise ConfigError(
                f"{self._files} does not record how raw values become inputs. Export a model that "
                "was trained on Tabular or a click-log reader, or pass the arrays to run()"
            )
        raw = self.manifest["raw"]
        made = to_inputs(rows, raw["reader"])
        if isinstance(made["ids"], Ragged):
            made["ids_ids"], made["ids_lengths"] = made.pop("ids")
        found = {name: made[field] for name, field in raw["fields"].items() if field in made}
        return self._checked({**found, **others})

    def predict(self, rows: RawRows, **others: np.ndarray) -> Any:
        """The model's output for raw `rows`. The arguments are those of `inputs`."""
        return self.run(self.inputs(rows, **others))

    def run(self, inputs: dict[str, np.ndarray]) -> Any:
        """The output for `inputs`, from Paddle's predictor on the CPU. Threads take turns.

        Returns:
            An array, or for a model with several outputs a dict by their names.
        """
        inputs = self._checked(inputs)
        with self._lock:
            predictor = self._predictor = self._predictor or self._load()
            for name, array in inputs.items():
                predictor.get_input_handle(name).copy_from_cpu(array)
            predictor.run()
            handles = map(predictor.get_output_handle, predictor.get_output_names())
            arrays = [handle.copy_to_cpu() for handle in handles]
        names = [output["name"] for output in self.manifest["outputs"]]
        return arrays[0] if names == ["output"] else dict(zip(names, arrays, strict=True))

    def _checked(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """In the order and with the types of the graph, which may crash on other shapes."""
        entries = {entry["name"]: entry for entry in self.manifest["inputs"]}
        if inputs.keys() != entries.keys():
            raise ConfigError(
                f"{self._files} takes the inputs {list(entries)}, and has {list(inputs)}. Pass "
                "those that do not come from raw rows by name"
            )
        arrays = {n: np.ascontiguousarray(inputs[n], e["dtype"]) for n, e in entries.items()}
        for name, array in arrays.items():
            shape = entries[name]["shape"]
            sizes = zip(shape, array.shape, strict=False)
            if len(shape) != array.ndim or any(own not in (None, size) for own, size in sizes):
                raise ConfigError(f"pass the input {name!r} as {shape}, not {list(array.shape)}")
        return arrays

    def _load(self) -> Any:
        files, listed = self._files, self.manifest["files"]
        if "increment" in self.manifest:
            raise CheckpointError(f"{files} is an increment. Serve what apply_increments gives")
        if files.name != files.stem:
            raise ConfigError(f"{files} is an ONNX file. Give inputs() to an ONNX runtime")
        from paddle import inference

        with tempfile.TemporaryDirectory() as scratch:
            suffixes = [suffix for suffix in SUFFIXES[:3] if files.stem + suffix in listed]
            paths = [str(files.fetch(self.manifest, suffix, Path(scratch))) for suffix in suffixes]
            config = inference.Config(*[*paths, ""][:2])
            config.disable_glog_info()
            config.disable_mkldnn()  # its fusions go wrong on int64, which ids are
            return inference.create_predictor(config)


def apply_increments(
    base: Location, increments: Location | Sequence[Location], to: Location | None = None
) -> None:
    """Turn a full export and the increments after it into the newest full export.

    Raises `CheckpointError`, and writes nothing, if an increment was made for another export than
    the one before it.

    Args:
        base: a full export.
        increments: one from `trainer.export(path, since=...)`, or several, the oldest first.
        to: where to write. Left out, the result replaces `base`.

    Example:
        >>> apply_increments("exports/monday", ["exports/tuesday", "exports/wednesday"], "live/ctr")
    """
    paths = [increments] if isinstance(increments, str | os.PathLike) else list(increments)
    if not paths:
        raise ConfigError("apply_increments needs at least one increment. Serve the base as it is")
    chain = chains.checked_chain(Files(base), [Files(path) for path in paths])
    chains.apply(chain, Files(base if to is None else to))
