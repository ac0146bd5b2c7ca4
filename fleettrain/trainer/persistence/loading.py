"""`trainer.load`: all of a model or what fits of it, and the optimizer's state."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from fleettrain.compat.loading import mark_loaded
from fleettrain.compat.tensors import assign
from fleettrain.core.state import Snapshot
from fleettrain.core.weights import differences, listed
from fleettrain.errors import CheckpointError
from fleettrain.sparse.training.detect import TableLayer, sparse_layers
from fleettrain.sparse.training.header import fitting_parts
from fleettrain.storage.series import read
from fleettrain.trainer.persistence import saving
from fleettrain.trainer.persistence.foreign import read_foreign
from fleettrain.trainer.run import Run

Location = str | os.PathLike[str]


def load(run: Run, path: Location, strict: bool, optimizer: bool) -> None:
    """On every rank. The arguments are those of `Trainer.load`."""
    state, model = run.state, run.state.model
    tree, parts = state.on_main(lambda: _read(run, path, optimizer)) or (None, ())
    wanted = tree and {key: tree[key] for key in ("model", "fields", "vocabulary") if key in tree}
    wanted = state.group.broadcast(wanted)
    if strict:
        saving.apply(run, wanted, parts, False)
        taken = set(wanted["model"])
    else:
        taken = _apply_what_fits(run, wanted, parts, os.fspath(path))
    mark_loaded(parameter for name, parameter in model.named_parameters() if name in taken)
    run.unreached, run.outdated, run.loaded_optimizer = False, False, None
    if optimizer:
        kept = state.on_main(lambda: _optimizer_of(run, path, tree, taken))
        run.loaded_optimizer = kept or Snapshot(None, iter(()))


def _read(run: Run, path: Location, optimizer: bool) -> tuple[Any, Iterable[Any]]:
    if (weights := read_foreign(run.state.model, path)) is not None:
        # Such a file says nothing about the data, so what the script has shown stands.
        tree, parts = {"model": weights, **saving.about_the_data(run)}, iter(())
    else:
        # A script that is run again must find its checkpoints as they were at this line before.
        tree, parts = read(path, (run.id, run.state.step) if run.is_replaying else None)
    if not optimizer:
        return tree, parts
    if "optimizer" not in tree:
        raise CheckpointError(
            f"{os.fspath(path)} holds no optimizer state. Load a Checkpoint's folder, or leave "
            "optimizer=True out"
        )
    # The state belongs to the weights that were trained, and not to their average.
    return {**tree, "model": tree.get("training_model", tree["model"])}, parts


def _apply_what_fits(run: Run, tree: dict[str, Any], parts: Iterable[Any], name: str) -> set[str]:
    """Returns the names of the weights that it took."""
    state, saved = run.state, tree["model"]
    own = state.model.state_dict()
    parts, left = state.on_main(lambda: fitting_parts(state.model, parts)) or ((), None)
    left = state.group.broadcast(left)
    layers = dict(state.model.named_sublayers(include_self=True))
    handles = {id(layers[t].handle) for t in left if isinstance(layers.get(t), TableLayer)}
    faults = differences(state.model, {path: array.shape for path, array in saved.items()})
    taken = {path for path in own if path not in faults and id(own[path]) not in handles}
    # A table's handle is no weight to a user.
    reasons = [why for path, why in faults.items() if path.rpartition(".")[0] not in left]
    reasons += left.values()
    if not taken:
        raise CheckpointError(
            f"nothing in {name} fits this model: {listed(reasons, '; ')}. Build the model with "
            "the same names for its layers"
        )
    for path in taken:
        assign(own[path], saved[path])
    run.engine.load_parts(parts)
    if not reasons:
        run.objective.fields.load_state_dict(tree.get("fields", {}))
    if taken >= saved.keys():  # a new head is for a new task, whose classes are its own
        run.vocabulary = tree.get("vocabulary", {})
    if reasons:
        run.say(
            f"loaded {len(taken)} of {len(own)} weights from {name}. Not loaded: "
            + listed(reasons, "; ", most=12)
        )
    return taken


def _optimizer_of(run: Run, path: Location, tree: Any, taken: Collection[str]) -> Snapshot:
    """What `fit` needs to go on with the saved optimizer, for the weights that were `taken`."""
    parts: Iterator[Any] = iter(())
    if sparse_layers(run.state.model):  # a row's state is beside it, and is taken only during fit
        parts = fitting_parts(run.state.model, _read(run, path, True)[1])[0]
    kept = {key: tree[key] for key in ("run", "progress") if key in tree}
    return Snapshot({**kept, "optimizer": _only(tree["optimizer"], taken)}, parts)


def _only(state: Any, taken: Collection[str]) -> Any:
    if isinstance(state, list):
        return [_only(item, taken) for item in state]
    if not isinstance(state, Mapping):
        return state
    slots = (
        {"slots": {p: s for p, s in state["slots"].items() if p in taken}}
        if "slots" in state
        else {}
    )
    return {
        key: slots.get(key) if key in slots else _only(item, taken) for key, item in state.items()
    }
