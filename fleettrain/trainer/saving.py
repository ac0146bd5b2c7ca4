"""Saving and loading a model. Only the main rank touches the disk."""

import os
from collections.abc import Iterable
from typing import Any

from fleettrain.compat.loading import mark_loaded
from fleettrain.compat.tensors import view
from fleettrain.core.weights import set_weights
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


def load(run: Run, path: str | os.PathLike[str]) -> None:
    from fleettrain.storage.series import read

    state = run.state
    # A script that is run again must find its checkpoints as they were at this line the first time.
    until = (run.id, state.step) if run.is_replaying else None
    tree, parts = state.on_main(lambda: read(path, until)) or (None, ())
    wanted = tree and {key: tree[key] for key in ("model", "fields", "vocabulary") if key in tree}
    apply(run, state.group.broadcast(wanted), parts, False)
    mark_loaded(state.model.parameters())
    run.unreached = False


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
