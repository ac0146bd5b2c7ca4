"""The whole of a run as a tree of arrays and plain values."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.hooks import invoke
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.state import Snapshot
from fleettrain.core.weights import get_weights
from fleettrain.trainer.call import FitCall
from fleettrain.trainer.persistence import saving
from fleettrain.trainer.run import Run
from fleettrain.utils.tree import map_leaves

_OF_THE_STATE = ("step", "epoch", "epoch_step", "loss", "history")


def take(run: Run, call: FitCall) -> Snapshot:
    """On every rank, at a boundary."""
    state = run.state
    run.engine.synchronize()
    record, metrics = call.record(), state.group.gather(run.tracker.state())
    optimizer = run.engine.state_dict()
    evaluated = None
    if run.hooks.has("around_eval"):
        with run.hooks.around("around_eval"):
            evaluated = get_weights(state.model) if state.is_main else None
    if not state.is_main:
        return Snapshot(None, iter(()))
    tree = {
        "model": get_weights(state.model),
        **saving.about_the_data(run),
        "optimizer": optimizer,
        "progress": progress(run, call),
        "run": {"id": run.id, "call": record, "finished": list(run.finished)},
        "learned": run.learned,
        "tallies": metrics,
        "callbacks": {
            name: map_leaves(_host_copy, saved)
            for name, callback in _named(run.callbacks)
            if (saved := invoke(callback, "state_dict"))
        },
    }
    if evaluated:  # `trainer.load` should give the weights that earned the metrics
        tree.update(model=evaluated, training_model=tree["model"])
    return Snapshot(tree, run.engine.parts(with_optimizer=True))


def progress(run: Run, call: FitCall) -> dict[str, Any]:
    """Where training stands."""
    return {
        **{name: copy.deepcopy(getattr(run.state, name)) for name in _OF_THE_STATE},
        "position": run.position,
        "fit_index": len(run.finished),
        "first_step": call.first_step,
        "first_epoch": call.first_epoch,
    }


def apply(run: Run, call: FitCall, tree: Any, parts: Iterable[Any]) -> None:
    """On every rank, each with the tree: take all of a snapshot but the learning rate."""
    saving.apply(run, {**tree, "model": tree.get("training_model", tree["model"])}, parts, True)
    run.engine.load_state_dict(tree["optimizer"])
    progress = tree["progress"]
    for name in _OF_THE_STATE:
        setattr(run.state, name, copy.deepcopy(progress[name]))
    run.position, run.learned = progress["position"], tree.get("learned", [])
    call.first_step, call.first_epoch = progress["first_step"], progress["first_epoch"]
    run.tracker = run.new_tracker()
    run.tracker.load(tree["tallies"])
    for name, callback in _named(run.callbacks):
        if name in tree["callbacks"]:
            invoke(callback, "load_state_dict", tree["callbacks"][name])


def _named(callbacks: list[Callback]) -> Iterator[tuple[str, Callback]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}-{seen[name]}", callback


def _host_copy(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, paddle.Tensor) else copy.copy(value)
