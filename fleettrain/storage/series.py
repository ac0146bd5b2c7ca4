"""A run's checkpoints: one save for each step, side by side in a folder."""

import math
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from fleettrain.errors import CheckpointError
from fleettrain.storage import saves
from fleettrain.storage.folder import Damaged, Folder, Location
from fleettrain.storage.records import Records
from fleettrain.utils.log import say

_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


class Score(NamedTuple):
    """What a checkpoint's weights achieved."""

    monitor: str
    mode: str  # "min" or "max"
    value: float


class Place(NamedTuple):
    """Where a checkpoint stands in its run."""

    run: str
    #: The step at which each call of `fit` began and ended. The last one is this checkpoint's.
    calls: list[list[int]]


class Series:
    """Which checkpoint is newest or best follows from their manifests alone.

    So there is no index that a kill could leave out of date. With `until`, a run's id and a step,
    that run's later checkpoints are left out.
    """

    def __init__(self, path: Location, until: tuple[str, int] | None = None) -> None:
        self.folder, self._until = Folder(path), until
        self._records = Records()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Take the folder for one job, and find out now whether it can be written."""
        if saves.MANIFEST in self.folder.names():
            raise CheckpointError(
                f"{self.folder} is a saved model or a single checkpoint: choose another folder"
            )
        with self.folder.claimed():
            self.folder.write(".fleettrain-probe", [b"?"])
            self.folder.delete([".fleettrain-probe"])
            yield

    def at(self, step: int) -> Folder:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """The steps of the checkpoints that were finished, oldest first."""
        steps = [step for step, finished in self._scan().items() if finished]
        if self._until and steps and self._label(steps[-1]).get("run") == self._until[0]:
            return [step for step in steps if step <= self._until[1]]
        return steps

    def newest(self) -> tuple[Folder, saves.Contents] | None:
        """Read the newest whole checkpoint, reporting any damaged one that is passed over."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.at(step), saves.read_save(self.at(step))
            except Damaged as error:
                if step == steps[0]:
                    raise Damaged(f"{error}, and there is no earlier checkpoint") from error
                say(f"{error.args[0]}; using the checkpoint before it")
        return None

    def best(self) -> int | None:
        """The step with the best score in the latest call of `fit`."""
        steps = self.steps()
        return self._best(steps, *self._calls(steps[-1])[-1]) if steps else None

    def add(
        self,
        step: int,
        tree: Any,
        parts: Iterable[Any] = (),
        score: Score | None = None,
        place: Place | None = None,
    ) -> None:
        if score is None and saves.MANIFEST in self.at(step).names():
            score = self._score(step)  # a step that is saved again keeps its score
        label = {**(score._asdict() if score else {}), **(place._asdict() if place else {})}
        saves.write(self.at(step).url, self._records.moved_out(tree), parts, label=label or None)

    def rate(self, step: int, score: Score) -> None:
        saves.relabel(self.at(step), {**self._label(step), **score._asdict()})

    def prune(self, step: int, keep: int) -> None:
        """Of the checkpoints up to `step`, leave the last `keep`, and each call's last and best.

        A script that is run again needs those, to go through its finished calls of `fit`.
        """
        earlier = {s: finished for s, finished in self._scan().items() if s <= step}
        steps, calls = [s for s, finished in earlier.items() if finished], self._calls(step)
        kept = {*steps[-keep:], *(last for _, last in calls)}
        for first, last in calls:
            if any(first < s <= last and s not in kept for s in steps):
                kept.add(self._best(steps, first, last) or last)
        for old in sorted(set(earlier) - kept):
            saves.delete_save(self.at(old))

    def _best(self, steps: Iterable[int], first: int, last: int) -> int | None:
        """By the metric last monitored; the earliest of equals."""
        found = {step: self._score(step) for step in steps if first < step <= last}
        scores = {step: s for step, s in found.items() if s and math.isfinite(s.value)}
        if not scores:
            return None
        latest = scores[max(scores)]
        rivals = {step: s.value for step, s in scores.items() if s[:2] == latest[:2]}
        return (min if latest.mode == "min" else max)(rivals, key=rivals.__getitem__)

    def _scan(self) -> dict[int, bool]:
        found = (_STEP.fullmatch(name) for name in self.folder.names())
        steps = sorted(int(match[1]) for match in found if match)
        return {step: saves.MANIFEST in self.at(step).names() for step in steps}

    def _label(self, step: int) -> dict[str, Any]:
        with suppress(Damaged, TypeError, ValueError):
            return dict(saves.read_manifest(self.at(step))["label"])
        return {}

    def _calls(self, step: int) -> list[list[int]]:
        return self._label(step).get("calls", [[-1, step]])

    def _score(self, step: int) -> Score | None:
        label = self._label(step)
        return Score(*map(label.get, Score._fields)) if "value" in label else None  # type: ignore[arg-type]


def write_model(path: Location, tree: Any, parts: Iterable[Any]) -> None:
    """Write a saved model, which must neither replace a checkpoint nor pass for one."""
    folder, (parent, name) = Folder(path), posixpath.split(os.fspath(path).rstrip("/"))
    siblings = Series(parent or ".") if _STEP.fullmatch(name) else None
    others = [siblings.at(step) for step in siblings.steps()[-1:]] if siblings else []
    if any(map(_is_checkpoint, [folder, *others])):
        raise CheckpointError(f"{folder} belongs to a Checkpoint: save to another folder")
    saves.write(path, tree, parts)


def _is_checkpoint(folder: Folder) -> bool:
    with suppress(Damaged, TypeError):
        if saves.MANIFEST in folder.names():
            return "progress" in saves.read_manifest(folder)["main"]["tree"]
    return False


def read(path: Location, until: tuple[str, int] | None = None) -> saves.Contents:
    """Verify a save, then return its tree and an iterator that loads its parts one at a time.

    A folder of checkpoints gives its newest whole one, and `<that folder>/best` its best one.
    `until` is that of `Series`.
    """
    folder = Folder(path)
    names = folder.names()
    if saves.MANIFEST in names:
        return saves.read_save(folder)
    parent, name = posixpath.split(os.fspath(path).rstrip("/"))
    if name == "best" and not names and (series := Series(parent or ".", until)).steps():
        if (step := series.best()) is None:
            raise CheckpointError(
                f"no checkpoint of the latest fit in {series.folder} has a score: give fit "
                "val_data, or train with Checkpoint(monitor=...)"
            )
        return saves.read_save(series.at(step))
    if newest := Series(path, until).newest():
        return newest[1]
    raise CheckpointError(
        f"there is no saved model or checkpoint at {folder}. "
        "Give the folder that trainer.save or Checkpoint was given"
    )
