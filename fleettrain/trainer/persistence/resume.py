"""What a call of `fit` does with a snapshot: resume, pass over, go on with new data, or refuse."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fleettrain.compat.optimizers import rate
from fleettrain.compat.optimizers.state import split_state
from fleettrain.core.state import Snapshot
from fleettrain.data.identity import difference
from fleettrain.errors import CheckpointError
from fleettrain.trainer.call import TABLE, FitCall, combined, digest
from fleettrain.trainer.persistence import growth, learned, saving, snapshot
from fleettrain.trainer.run import Run


@dataclass
class Resumer:
    """Takes and restores the snapshots of one call. Every rank calls every method."""

    run: Run
    call: FitCall
    #: The step, the epoch and the history's length of the newest snapshot that was taken up.
    newest: tuple[int, int, int] | None = None
    #: Whether an earlier run of the script finished this call, and went on to another.
    passed_over: bool = False
    _record: dict[str, Any] | None = None  # of a call that is passed over
    _repeated: bool = False  # its data was learned before the newest checkpoint's

    def __post_init__(self) -> None:
        self.run.outdated = False
        self._copier = snapshot.Copier()
        self._changes: list[str] = []  # the settings in which the checkpoint differs

    def finished(self) -> dict[str, Any] | None:
        """The record of this call, for the snapshots of later ones."""
        if self.passed_over or not self.run.hooks.has("on_restore"):
            return self._record
        run, record, progress = self.run, self.call.record(), snapshot.progress(self.run, self.call)
        run.learned = learned.added(run.learned, learned.entry(record, progress))
        steps = {"first_step": progress["first_step"], "last_step": progress["step"]}
        history = copy.deepcopy(progress["history"])  # the script may change what fit returns
        return {**record, **steps, "history": history, "repeated": self._repeated}

    def snapshot(self) -> Snapshot:
        return snapshot.take(self.run, self.call, self._copier)

    def restore(
        self,
        tree: Any,
        parts: Iterable[Any],
        new_data: str,
        earlier: Callable[[int], Snapshot | None] | None,
    ) -> bool:
        run, state, index = self.run, self.run.state, len(self.run.finished)
        found = state.group.broadcast(tree and {key: tree.get(key) for key in ("progress", "run")})
        # What an earlier call of `fit` saved is no newer than what this process holds.
        if not found or (found["progress"]["fit_index"] < index and not self._follows_repeat()):
            return False
        progress, saved = found["progress"], found["run"]
        age = progress["step"], progress["epoch"], len(progress["history"])
        if self.newest and age <= self.newest:
            return False
        self.newest = age
        later = progress["fit_index"] > index
        # The first release recorded no calls, so its checkpoints are taken on trust.
        record = saved and (saved["finished"][index] if later else saved["call"])
        goes_on = new_data == "continue"
        if goes_on and later and record and not self._replays(record):
            record, later = saved["call"], False
        run.id = saved["id"] if saved else run.id
        run.unreached = self.passed_over = self._repeated = False
        self._changes = []
        self.call.started_from = record and record["loaded"]

        if record and (cause := self._other_call(record, tree, new_data)):
            self._go_on(tree, parts, learned.entry(record, progress), cause)
        elif later:
            self._pass_over(record, tree, parts, earlier)
        else:
            self._changes = self._other_batch(record)
            self._apply(tree, parts)
        state.stopping = self.passed_over or self._repeated
        run.outdated = goes_on and state.stopping
        return True

    def check_trained(self) -> None:
        """Results of other settings must not pass for this call's, as in a search in one folder."""
        state = self.run.state
        idle = self.newest and (state.step, len(state.history)) == self.newest[::2]
        if idle and self._changes and not (self.passed_over or self._repeated):
            raise CheckpointError(
                f"the checkpoint is of a finished run with other settings ({self._changes[0]}), "
                "so this call of fit would return that run's results. Give Checkpoint a folder "
                "for each set of settings, or give fit more epochs to train on."
            )

    def _other_batch(self, record: dict[str, Any] | None) -> list[str]:
        """A size that only follows the number of ranks is no other setting."""
        was, now = (record or {}).get("batch"), self.call.record()["batch"]
        if was and was["rows"] not in (now["rows"], now["rows"] / now["ranks"] * was["ranks"]):
            return [f"batches of {was['rows']} rows, not {now['rows']}"]
        return []

    def _follows_repeat(self) -> bool:
        """Whether the last call took no step, and so left this process at the newest checkpoint."""
        return bool(self.run.finished and (self.run.finished[-1] or {}).get("repeated"))

    def _replays(self, record: dict[str, Any]) -> bool:
        """Whether this is the call that trained at the same place in an earlier run's script."""
        same = not difference(record["data"], self.call.identify())
        trained = not (record.get("repeated") or self._follows_repeat())
        return same and trained and record["seed"] == self.call.seed

    def _go_on(self, tree: Any, parts: Iterable[Any], last: learned.Entry, cause: str) -> None:
        """Start from the checkpoint of another call, unless this one's data is learned already."""
        run, call, state = self.run, self.call, self.run.state
        tree, parts = state.on_main(lambda: growth.grown(run, tree, parts)) or (None, ())
        self._apply(tree, parts, new_data=True)
        run.begin_epoch()
        run.learned = learned.added(run.learned, last)
        call.first_step, call.first_epoch = state.step, state.epoch
        known = learned.find(run.learned, call.identify(), call.seed)
        self._repeated, state.history = (
            bool(known),
            copy.deepcopy(known["results"] if known else []),
        )
        if known:
            run.say(
                "not training: this data was learned in steps {} to {}".format(*known["steps"])
                + ", in part, before other data came" * known["cut_short"]
                + f". The model has the newest weights, of step {state.step}. To learn it once "
                "more, give the Trainer another seed"
            )
        else:
            cut = ". The rest of the checkpoint's own data stays unlearned" * last["cut_short"]
            run.say(f"training on from step {state.step}: the checkpoint {cause}{cut}")

    def _other_call(self, record: dict[str, Any], tree: Any, new_data: str) -> str | None:
        """How the record is of another call, if it is. Raises unless the script allows for that."""
        run, call = self.run, self.call
        data = difference(record["data"], call.identify())
        other_weights = run.state.group.broadcast(tree and self._other_weights(record, tree))
        if data:
            cause = f"was trained on other data than this call of fit has: {data}"
        elif record["seed"] != call.seed:
            cause = f"was trained with seed={record['seed']}, and this run has seed={call.seed}"
        elif other_weights:
            cause = "did not start from the weights that the script has loaded"
        else:
            return None
        if new_data != "continue":
            raise CheckpointError(
                f"the checkpoint {cause}. For a new run, give Checkpoint another folder. To train "
                "on from the checkpoint, with all its state, pass new_data='continue' to it."
            )
        if other_weights:
            run.say("the checkpoint's weights replace those that the script has loaded")
        return cause if data or record["seed"] != call.seed else None

    def _other_weights(self, record: dict[str, Any], tree: Any) -> bool:
        own, saved = self.call.loaded, tree["model"]
        if combined(own) in (None, record["loaded"]):
            return False
        # A script that loads the checkpoint's own weights loses nothing by resuming.
        dense = [path for path in own if not own[path].startswith(TABLE)]
        return not dense or any(p not in saved or digest(saved[p]) != own[p] for p in dense)

    def _pass_over(
        self,
        record: dict[str, Any] | None,
        tree: Any,
        parts: Iterable[Any],
        earlier: Callable[[int], Snapshot | None] | None,
    ) -> None:
        run, state = self.run, self.run.state
        self.passed_over, self._record = True, record
        if record and record["limits"] != (limits := self.call.record()["limits"]):
            raise CheckpointError(
                f"this call of fit has {_words(limits)}, but ran with {_words(record['limits'])}, "
                "and a later call has built on that. Change it back, or use another folder."
            )
        run.say("passing over this call of fit, which an earlier run of the script finished")
        if record and record["last_step"] == record["first_step"]:
            return  # it took no step
        own = state.on_main(lambda: earlier(record["last_step"])) if record and earlier else None
        if state.group.broadcast(own is not None):
            self._apply(*(own or (None, ())))
        else:
            tree = state.group.broadcast(tree and {"model": tree["model"]})
            saving.apply(run, tree, parts, True)
            run.say("its own checkpoint is gone, so the model has the weights of a later call")
            run.unreached = record is not None
        state.history = copy.deepcopy(record["history"]) if record else []

    def _apply(self, tree: Any, parts: Iterable[Any], new_data: bool = False) -> None:
        run, call = self.run, self.call
        tree = run.state.group.broadcast(tree)
        snapshot.apply(run, call, tree, parts)
        if not (new_data and call.own_schedule):
            self._restore_rate(tree)

    def take_loaded_optimizer(self) -> None:
        """Go on with the state that `trainer.load(optimizer=True)` has read."""
        run = self.run
        if run.loaded_optimizer is not None:
            (tree, parts), run.loaded_optimizer = run.loaded_optimizer, None
            tree = run.state.group.broadcast(tree)
            run.engine.load_parts(parts)
            run.engine.load_state_dict(tree["optimizer"])
            if not self.call.own_schedule:
                self._restore_rate(tree)

    def _restore_rate(self, tree: Any) -> None:
        optimizers, settings = self.run.state.optimizers, self.call.optimizers
        recorded = tree["run"]["call"]["optimizer"] if "run" in tree else settings
        recorded = recorded if isinstance(recorded, list) else [recorded]
        states = split_state(tree["optimizer"], optimizers)
        each = zip(optimizers, states, recorded, settings, strict=True)
        for index, (optimizer, saved, was, now) in enumerate(each):
            changed = [name for name in was if now.get(name, was[name]) != was[name]]
            if {"learning_rate", "lr_interval"}.isdisjoint(changed):
                rate.restore_rate(optimizer, saved)
            else:
                recount = "lr_interval" in changed or not _counts(was["learning_rate"])
                position = tree["progress"][now["lr_interval"]] if recount else None
                rate.advance(optimizer, saved, was["learning_rate"], position)
            whose = f" of optimizer {index}" * (len(optimizers) > 1)
            for name in () if self.passed_over else changed:
                self._changes.append(f"{name}{whose} {_words(was[name])}, not {_words(now[name])}")
                self.run.say(
                    f"{name}{whose} was {_words(was[name])} in the checkpoint; going on with the "
                    f"script's {_words(now[name])}"
                )


def _counts(learning_rate: Any) -> bool:
    """Whether the settings are of a schedule that has a position."""
    return isinstance(learning_rate, dict) and "patience" not in learning_rate


def _words(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    own = ", ".join(f"{k}={_words(v)}" for k, v in value.items() if k != "type" and v is not None)
    return f"{value['type']}({own})" if "type" in value else own
