"""Whether saved tables fit a model. This loads none of the code that trains tables."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from paddle import nn

from fleettrain.errors import CheckpointError
from fleettrain.sparse.training.detect import TableLayer, sparse_layers


def checked_parts(model: nn.Layer, parts: Iterable[Any], resuming: bool) -> Iterator[Any]:
    """`parts` as they were, once the first has passed `check_header`."""
    parts = iter(parts)
    first = list(itertools.islice(parts, 1))
    check_header(model, first[0]["tables"] if first else {}, resuming)
    return itertools.chain(first, parts)


def fitting_parts(model: nn.Layer, parts: Iterable[Any]) -> tuple[Iterator[Any], dict[str, str]]:
    """`parts` without the tables that do not fit `model`, and by name why those do not."""
    parts = iter(parts)
    first: dict[str, Any] = next(parts, {"tables": {}})
    layers = sparse_layers(model)
    saved, known = first["tables"], dict(model.named_sublayers(include_self=True))
    left = {name: f"table {name!r} is not in this model" for name in saved if name not in known}
    for name, layer in layers.items():
        if isinstance(layer, TableLayer):
            try:
                _check_settings(name, layer, saved.get(name))
            except CheckpointError as error:
                left[name] = str(error).rpartition(". Build")[0]
        elif name in saved and saved[name]["dim"] != layer.weight.shape[1]:
            left[name] = f"table {name!r} was saved with {saved[name]['dim']} columns"
    header = {name: None if name in left else saved.get(name) for name in layers}
    rows = (part for part in parts if header.get(part["table"]))
    return itertools.chain([{**first, "tables": header}], rows), left


def check_header(model: nn.Layer, header: dict[str, Any], resuming: bool) -> None:
    """Refuse saved tables that `model` would lose or misread.

    Args:
        header: the description of each saved table, by its layer's path. None leaves a table of
            the model as it is.
        resuming: whether the optimizer's state is wanted too.
    """
    left = {name for name, saved in header.items() if saved is None}
    layers = sparse_layers(model)
    for name, layer in layers.items():
        if isinstance(layer, TableLayer) and name not in left:
            _check_settings(name, layer, header.get(name))
    for name in (name for name in header if name not in layers):
        if not isinstance(dict(model.named_sublayers(include_self=True)).get(name), nn.Embedding):
            raise CheckpointError(
                f"the saved weights belong to another model: this one has no table {name!r}. "
                "Build the model as it was when it was saved."
            )
        # The rows of an nn.Embedding are among the model's weights, but their state is not.
        if resuming and header[name]["state"]:
            raise CheckpointError(
                f"the embedding {name!r} was trained with sparse=True, and would lose its "
                "optimizer state. Build it with sparse=True, or take only the weights with "
                "trainer.load and checkpoint to another folder."
            )


def _check_settings(name: str, layer: TableLayer, saved: dict[str, Any] | None) -> None:
    advice = "Build the model as it was when it was saved."
    if saved is None:
        raise CheckpointError(f"the saved weights have no table {name!r}. {advice}")
    own = layer.settings()
    # The first release recorded only `dim`.
    differences = [
        f"{saved[key]} columns, but has {value}"
        if key == "dim"
        else f"{key}={saved[key]!r}, but has {key}={value!r}"
        for key, value in own.items()
        if saved.get(key, value) != value
    ]
    if differences:
        raise CheckpointError(
            f"table {name!r} was saved with {'; and with '.join(differences)}. {advice}"
        )
