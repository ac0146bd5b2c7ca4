"""The whole of a run as a tree of arrays and plain values."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.hooks import invoke
from fleettrain.compat.tensors import view
from fleettrain.core.state import Snapshot
from fleettrain.trainer.call import FitCall
from fleettrain.trainer.persistence import saving
from fleettrain.trainer.run import Run
from fleettrain.utils.tree import map_leaves

_OF_THE_STATE = ("step", "epoch", "epoch_step", "loss", "history")


class Copier:
    """Copies live arrays for the snapshots of one call.

    A step is saved before its validation and after it. While the first snapshot is still being
    written, the second shares the arrays that have not changed, so memory holds them once.
    """

    def __init__(self) -> None:
        self._held: WeakValueDictionary[tuple[str, int], np.ndarray] = WeakValueDictionary()

    def copied(self, name: str, tree: Any) -> Any:
        """`tree`, a part of a snapshot, with host copies of its tensors and arrays."""
        places = itertools.count()

        def copied(value: Any) -> Any:
            array = view(value) if isinstance(value, paddle.Tensor) else value
            if not isinstance(array, np.ndarray):
                return copy.copy(value)
            key = name, next(places)
            held = self._held.get(key)
            if held is not None and held.dtype == array.dtype and np.array_equal(held, array):
                return held
            read_back = array is not value and array.flags.writeable  # a copy already
            own = self._held[key] = array if read_back else array.copy()
            return own

        return map_leaves(copied, tree)


def take(run: Run, call: FitCall, copier: Copier) -> Snapshot:
    """On every rank, at a boundary."""
    state = run.state
    run.engine.synchronize()
    record, metrics = call.record(), state.group.gather(run.tracker.state())
    live = run.engine.state_dict()  # which may gather the shares of all ranks
    optimizer = copier.copied("optimizer", live) if state.is_main else None
    evaluated = None
    if run.hooks.has("around_eval"):
        with run.hooks.around("around_eval"):
            weights = state.model.state_dict() if state.is_main else None
            evaluated = copier.copied("evaluated", weights)
    if not state.is_main:
        return Snapshot(None, iter(()))
    tree = {
        "model": copier.copied("model", state.model.state_dict()),
        **saving.about_the_data(run),
        "optimizer": optimizer,
        "progress": progress(run, call),
        "run": {"id": run.id, "call": record, "finished": list(run.finished)},
        "learned": run.learned,
        "tallies": metrics,
        "callbacks": {
            name: copier.copied(f"callback {name}", saved)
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
        **{name: getattr(run.state, name) for name in _OF_THE_STATE},
        # Hooks add only to the last entry, and a copy of all would grow with every save.
        "history": run.state.history[:-1] + copy.deepcopy(run.state.history[-1:]),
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
    # Copies, as one view that is kept would keep the whole file in memory.
    run.tracker.load(copy.deepcopy(tree["tallies"]))
    for name, callback in _named(run.callbacks):
        if name in tree["callbacks"]:
            invoke(callback, "load_state_dict", copy.deepcopy(tree["callbacks"][name]))


def _named(callbacks: list[Callback]) -> Iterator[tuple[str, Callback]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}-{seen[name]}", callback
