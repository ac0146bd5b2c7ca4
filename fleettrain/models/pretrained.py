"""Putting published weights into a model, and writing them back in that form."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
import paddle

from fleettrain.compat.loading import mark_loaded
from fleettrain.compat.tensors import assign
from fleettrain.core import hub
from fleettrain.core.published_files import read_json
from fleettrain.core.weights import linear_weights, listed
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.storage.weight_file import read_file

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NEW_WEIGHT_STD = 0.02


class Published:
    """A model in Hugging Face's layout. Its weights are fetched only once they are wanted."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        self.source, self.revision, self.name = source, revision, os.fspath(source)
        folder = hub.fetch(source, ["config.json"], revision)
        self.config = read_json(folder, "config.json")
        if not self.config:
            raise ConfigError(
                f"{self.name} has no config.json, so it is no model in Hugging Face's layout. For "
                "what trainer.save or a Checkpoint wrote, build the model and call trainer.load"
            )

    def classes(self) -> list[str] | None:
        """The names of the published head's outputs, unless they are only placeholders."""
        names = self.config.get("id2label") or dict(enumerate(self.config.get("label_names") or ()))
        found = [str(names[key]) for key in sorted(names, key=int)]
        return None if found == [f"LABEL_{n}" for n in range(len(found))] else found

    def weights(self) -> dict[str, np.ndarray]:
        """All arrays, under their published names."""
        patterns = [WEIGHTS, _INDEX, "model-*-of-*.safetensors"]
        folder = hub.fetch(self.source, patterns, self.revision)
        shards = set((read_json(folder, _INDEX).get("weight_map") or {}).values())
        names = [WEIGHTS] if (folder / WEIGHTS).exists() else sorted(shards)
        if not names:
            raise CheckpointError(self._no_weights(folder))
        weights: dict[str, np.ndarray] = {}
        for name in dict.fromkeys(Path(name).name for name in names):
            weights |= read_file(f"{folder}/{name}")[0]
        for name, array in weights.items():
            if name.endswith(".weight") and not (array.ndim and array.size):
                raise CheckpointError(
                    f"{name} in {self.name} has the shape {list(array.shape)}. Download it again"
                )
        return weights

    def _no_weights(self, folder: Path) -> str:
        timm = "architecture" in self.config
        convert = (
            f"timm.models.save_for_hf(timm.create_model({'hf-hub:' + self.name!r}, "
            "pretrained=True), FOLDER, safe_serialization=True)"
            if timm
            else f"transformers.{(self.config.get('architectures') or ['AutoModel'])[0]}"
            f".from_pretrained({self.name!r}).save_pretrained(FOLDER)"
        )
        cached = folder != Path(self.source).expanduser()
        return (
            f"{self.name} has no {WEIGHTS}. Pickles, such as pytorch_model.bin, are never read, as "
            f"they can run any code. If you trust them, convert them once with {convert}, and give "
            "that folder."
            + cached
            * " If the Hub is out of reach, the file may only be missing from the cache."
        )

    def load(
        self,
        model: paddle.nn.Layer,
        weights: Mapping[str, np.ndarray],
        name_of: Callable[[str], str],
        *,
        new: Collection[str],
        is_spare: Callable[[str], bool],
        seed: int,
    ) -> None:
        """Fill `model`, and refuse any difference that the arguments do not allow.

        Args:
            weights: by their published names, and in PyTorch's layout.
            name_of: the published name of one of the model's tensors.
            new: the model's tensors to start anew.
            is_spare: whether a published tensor may go unused, as another head does.
            seed: for the new weights, which are then the same in every process.
        """
        own, linear = model.state_dict(), linear_weights(model)
        names = {path: name_of(path) for path in own if path not in new}
        wanted = {
            name: list(own[path].shape)[:: -1 if path in linear else 1]
            for path, name in names.items()
        }
        faults = [
            *(f"{name} is missing" for name in wanted if name not in weights),
            *(
                f"{name} is {list(weights[name].shape)}, not {shape}"
                for name, shape in wanted.items()
                if name in weights and list(weights[name].shape) != shape
            ),
            *(
                f"{name} holds {weights[name].dtype}, as if quantized"
                for name in wanted
                if name in weights and weights[name].dtype.kind != "f"
            ),
            *(f"{name} has no place" for name in weights if not (name in wanted or is_spare(name))),
        ]
        if faults:
            raise CheckpointError(
                f"the weights of {self.name} do not fit {type(model).__name__} as its config.json "
                f"describes it: {listed(faults, '; ')}. Choose another model, or download it again"
            )
        for path, name in names.items():
            assign(own[path], weights[name].T if path in linear else weights[name])
        mark_loaded(p for path, p in model.named_parameters() if path in names)
        rng = np.random.default_rng(seed)
        for path in sorted(linear.intersection(new)):  # biases and norms start at 0 or 1
            assign(own[path], rng.normal(0, _NEW_WEIGHT_STD, own[path].shape).astype(np.float32))
        untrained = f"New, and still to be trained: {', '.join(new)}" if new else "None is new"
        hub.say_once(f"loaded {len(names)} weights from {self.name}. {untrained}")
