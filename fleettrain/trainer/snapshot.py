"""The whole of a run as a tree of arrays and plain values."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.hooks import invoke
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.state import Snapshot
from fleettrain.core.weights import get_weights, set_weights
from fleettrain.utils.tree import map_leaves

if TYPE_CHECKING:
    from fleettrain.trainer.run import Run

_PROGRESS = (
    *("step", "epoch", "epoch_step", "position", "loss"),
    *("fit_index", "first_step", "first_epoch", "history"),
)


def _named(callbacks: list[Callback]) -> Iterator[tuple[str, Callback]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}-{seen[name]}", callback


def _host_copy(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, paddle.Tensor) else copy.copy(value)


def take(run: Run) -> Snapshot:
    state = run.state
    assert run.tracker, "a snapshot is taken during fit"
    run.engine.synchronize()
    tallies = state.group.gather(run.tracker.state())
    optimizer = run.engine.state_dict()
    evaluated = None
    if run.hooks.has("around_eval"):
        with run.hooks.around("around_eval"):
            evaluated = get_weights(state.model) if state.is_main else None
    if not state.is_main:
        return Snapshot(None, iter(()))
    tree = {
        "model": get_weights(state.model),
        "optimizer": optimizer,
        "progress": copy.deepcopy(
            {name: getattr(state if hasattr(state, name) else run, name) for name in _PROGRESS}
        ),
        "tallies": tallies,
        "callbacks": {
            name: map_leaves(_host_copy, saved)
            for name, callback in _named(state.callbacks)
            if (saved := invoke(callback, "state_dict"))
        },
    }
    if evaluated:  # `trainer.load` should give the weights that earned the metrics
        tree.update(model=evaluated, training_model=tree["model"])
    return Snapshot(tree, run.engine.parts(with_optimizer=True))


def restore(run: Run, tree: Any, parts: Iterable[Any]) -> bool:
    state = run.state
    assert run.tracker, "a snapshot is restored during fit"
    # What an earlier call of `fit` saved is no newer than what this process holds.
    if tree is not None and tree["progress"]["fit_index"] < run.fit_index:
        tree = None
    tree = state.group.broadcast(tree)
    if tree is None:
        return False
    set_weights(state.model, tree.get("training_model", tree["model"]))
    run.engine.load_parts(parts if state.is_main else ())
    progress = tree["progress"]
    if progress["fit_index"] > run.fit_index:
        run.superseded = True
        return True
    run.engine.load_state_dict(tree["optimizer"])
    for name in _PROGRESS:
        setattr(state if hasattr(state, name) else run, name, progress[name])
    run.tracker.load(tree["tallies"])
    for name, callback in _named(state.callbacks):
        if name in tree["callbacks"]:
            invoke(callback, "load_state_dict", tree["callbacks"][name])
    return True
