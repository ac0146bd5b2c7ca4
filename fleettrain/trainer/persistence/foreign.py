"""Weights in a file that fleettrain did not write."""

import os
from typing import Any

import numpy as np
from paddle import nn

from fleettrain.core.weights import linear_weights, torch_name
from fleettrain.errors import CheckpointError
from fleettrain.storage.folder import Folder
from fleettrain.storage.saves import MANIFEST
from fleettrain.storage.weight_file import read_file

_PICKLES = (".pdparams", ".pdopt", ".pt", ".pth", ".bin", ".pkl", ".ckpt")


def read_foreign(model: nn.Layer, path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The weights in `path`, under the model's names. None if it is for `storage` to read."""
    location = os.fspath(path)
    name = location.partition("?")[0] if "://" in location else location
    if names := _holds(location):
        if {"config.json", "model.safetensors"} <= set(names) and MANIFEST not in names:
            raise CheckpointError(
                f"{location} is a model in Hugging Face's layout. Build the model from it, as in "
                f"Bert.from_pretrained({location!r}), or name its .safetensors file"
            )
        return None
    if name.endswith(_PICKLES):
        raise CheckpointError(
            f"{location} is a pickle, which can run any code, so fleettrain does not read it. If "
            f"you trust it, write: {_line(location)}"
        )
    return _as_paddles(model, *read_file(location)) if name.endswith(".safetensors") else None


def _holds(location: str) -> list[str]:
    try:
        return Folder(location).names()
    except CheckpointError:  # a file; any other fault comes again when it is read
        return []


def _line(location: str) -> str:
    if location.endswith(".pdparams"):
        return f"model.set_state_dict(paddle.load({location!r}))"
    if location.endswith(".pdopt"):
        return f"optimizer.set_state_dict(paddle.load({location!r}))"
    return (
        f"safetensors.torch.save_file(torch.load({location!r}), 'weights.safetensors', "
        "{'format': 'pt'}), and load that file"
    )


def _as_paddles(
    model: nn.Layer, weights: dict[str, np.ndarray], library: str | None
) -> dict[str, np.ndarray]:
    """Undo PyTorch's layout, if the file states it or its names and shapes show it."""
    own = {path: tuple(tensor.shape) for path, tensor in model.state_dict().items()}
    linear = linear_weights(model) & weights.keys()
    renamed = {torch_name(path): path for path in own if torch_name(path) not in own}
    oblong = [path for path in linear if own[path] != own[path][::-1]]
    straight = any(weights[path].shape == own[path] for path in oblong)
    turned = any(weights[path].shape == own[path][::-1] for path in oblong)
    shown = not renamed.keys().isdisjoint(weights) or (turned and not straight)
    if library != "pt" and not shown:
        return weights
    return {
        renamed.get(name, name): array.T if name in linear else array
        for name, array in weights.items()
        if not name.endswith("num_batches_tracked")
    }
