"""Saving and loading a model. Only the main rank touches the disk."""

import os
from collections.abc import Iterable
from typing import Any

from fleettrain.compat.tensors import view
from fleettrain.core.weights import set_weights
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.header import checked_parts
from fleettrain.trainer.run import Run


def save(run: Run, path: str | os.PathLike[str]) -> None:
    from fleettrain.storage.series import write_model

    def write() -> None:
        parts = run.engine.parts(with_optimizer=False)
        weights = {name: view(tensor) for name, tensor in run.state.model.state_dict().items()}
        write_model(path, {"model": weights, **about_the_data(run)}, parts)

    with run.trained_weights():
        run.state.on_main(write)


def save_pretrained(run: Run, folder: str | os.PathLike[str]) -> None:
    model = run.state.model
    if not hasattr(model, "save_pretrained"):
        raise ConfigError(f"{type(model).__name__} has no save_pretrained. Use trainer.save")
    with run.trained_weights():
        run.state.on_main(lambda: model.save_pretrained(folder))


def about_the_data(run: Run) -> dict[str, Any]:
    """What another process needs to read data as this one does."""
    return {"fields": run.objective.fields.state_dict(), "vocabulary": run.vocabulary}


def apply(run: Run, tree: dict[str, Any], parts: Iterable[Any], resuming: bool) -> None:
    """On every rank: take the model in `tree`, and the tables in the main rank's `parts`."""
    model = run.state.model
    checked = run.state.on_main(lambda: checked_parts(model, parts, resuming))
    set_weights(model, tree["model"])
    run.engine.load_parts(checked or ())
    run.objective.fields.load_state_dict(tree.get("fields", {}))
    run.vocabulary = tree.get("vocabulary", run.vocabulary if resuming else {})
