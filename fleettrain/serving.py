"""Using an export: raw rows as its inputs, scores, and increments. Only scoring needs a runtime."""

import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fleettrain.core.ragged import Ragged
from fleettrain.data.frames import columns_of, reordering
from fleettrain.data.tables.inputs import RawRows, to_inputs
from fleettrain.data.tables.text_inputs import TextRequest
from fleettrain.data.text.tokenizer import Tokenizer
from fleettrain.errors import ConfigError
from fleettrain.export import increments as chains
from fleettrain.export import runtimes
from fleettrain.export.files import Files

__all__ = ["Export", "apply_increments"]
Location = str | os.PathLike[str]
Inputs = Mapping[str, ArrayLike] | tuple[ArrayLike, ...] | ArrayLike
Request = RawRows | str | Sequence[Any] | Inputs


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
        self._runtime: runtimes.Runtime | None = None
        self._lock = threading.Lock()

    @property
    def classes(self) -> list[str] | None:
        """The class names by their numbers, if the training data had names."""
        names = {number: name for name, number in self.manifest.get("classes", {}).items()}
        return [names.get(n, str(n)) for n in range(max(names) + 1)] if names else None

    def inputs(self, rows: Request, **others: ArrayLike) -> dict[str, np.ndarray]:
        """The export's inputs by name, as the reader of its training data makes them from `rows`.

        Args:
            rows: a list of dicts, a DataFrame, an Arrow table, a dict of columns, or one row as a
                dict. None is a missing value, and further columns are ignored. After `Texts`, also
                a text, or a list of texts, of pairs or of lists of words. After an image
                reader, one or a list of paths, files' bytes, Pillow images or uint8 RGB arrays.
                After training on arrays, what `run` takes.
            others: inputs that the reader does not convert, such as columns of `keep`.
        """
        return self._convert(rows, others)[0]

    def predict(self, rows: Request, **others: ArrayLike) -> Any:
        """The model's output for raw `rows`. The arguments are those of `inputs`.

        A tagger gives a list, with an array [words, classes] for each text.
        """
        inputs, texts = self._convert(rows, others)
        output = self.run(inputs)
        return texts.answer(output) if texts else output

    def run(self, inputs: Inputs) -> Any:
        """The output on the CPU, from Paddle's predictor or ONNX Runtime. Threads take turns.

        Args:
            inputs: a dict of arrays by name, a tuple of them in order, or the only one.

        Returns:
            An array, or for a model with several outputs a dict by their names.
        """
        checked = self._checked(self._named(inputs))
        with self._lock:
            self._runtime = self._runtime or runtimes.load(self._files, self.manifest)
            arrays = self._runtime(checked)
        names = [output["name"] for output in self.manifest["outputs"]]
        return arrays[0] if names == ["output"] else dict(zip(names, arrays, strict=True))

    def _convert(
        self, rows: Any, others: dict[str, ArrayLike]
    ) -> tuple[dict[str, np.ndarray], TextRequest | None]:
        if not (raw := self.manifest.get("raw")):
            try:
                return self._checked({**self._named(rows), **others}), None
            except ConfigError as error:
                raise ConfigError(
                    f"{error}. This export does not record how raw values become inputs, as one "
                    "does after Tabular, Texts, a click-log reader, or images without a transform"
                ) from None
        reader, texts = raw["reader"], None
        if reader["format"] == "text":
            texts = TextRequest(rows, reader, self._tokenizer)
            made: dict[str, Any] = texts.inputs
        elif reader["format"] == "pictures":
            from fleettrain.data.images.inputs import to_batch

            made = {"pictures": to_batch(rows, reader)}
        elif isinstance((made := to_inputs(rows, reader))["ids"], Ragged):
            made["ids_ids"], made["ids_lengths"] = made.pop("ids")
        found = {name: made[field] for name, field in raw["fields"].items() if field in made}
        return self._checked({**found, **others}), texts

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        files = self._files
        with tempfile.TemporaryDirectory() as scratch:
            return Tokenizer(files.fetch(self.manifest, files.tokenizer_suffix, Path(scratch)))

    def _named(self, inputs: Inputs) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        names = [entry["name"] for entry in self.manifest["inputs"]]
        arrays = inputs if isinstance(inputs, tuple) else (inputs,)
        if len(arrays) != len(names):
            raise ConfigError(
                f"{self._files} takes the inputs {names}, and has {len(arrays)}. Pass them as a "
                "dict by name, or as a tuple in that order"
            )
        return dict(zip(names, arrays, strict=True))

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """In the order and with the types of the graph, which may crash on other shapes."""
        entries = {entry["name"]: entry for entry in self.manifest["inputs"]}
        if inputs.keys() != entries.keys():
            raise ConfigError(
                f"{self._files} takes the inputs {list(entries)}, and has {list(inputs)}. Pass "
                "each of them by name"
            )
        arrays = {name: _array(inputs[name], **entry) for name, entry in entries.items()}
        for name, learned in self.manifest.get("columns", {}).items():
            if places := reordering(columns_of(inputs[name]), learned):
                arrays[name] = arrays[name].take(places, 1)
        return arrays


def _array(value: Any, name: str, dtype: str, shape: list[int | None]) -> np.ndarray:
    try:
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            array = np.ascontiguousarray(given, dtype)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"pass the input {name!r} as an array of {dtype}: {error}") from None
    if given.dtype.kind == "f" and array.dtype.kind in "iu":
        # Beyond this a float has lost digits, and would be another id.
        exact = np.abs(given) <= 2.0 ** (np.finfo(given.dtype).nmant + 1)
        if not (exact & (given == array)).all():
            raise ConfigError(f"pass the input {name!r} as {dtype}: these floats do not fit that")
    sizes = zip(shape, array.shape, strict=False)
    if len(shape) != array.ndim or any(own not in (None, size) for own, size in sizes):
        free = ". For other sizes, export with None for them in input_spec="
        raise ConfigError(
            f"pass the input {name!r} as {shape}, not {list(array.shape)}"
            + free * (len(shape) == array.ndim > 2)
        )
    return array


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
