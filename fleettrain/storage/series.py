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
from fleettrain.utils.log import say


class Score(NamedTuple):
    """What a checkpoint's weights achieved."""

    monitor: str
    mode: str  # "min" or "max"
    value: float


class Series:
    """Which checkpoint is newest or best follows from their manifests alone.

    So there is no index that a kill could leave out of date.
    """

    def __init__(self, path: Location) -> None:
        self.folder = Folder(path)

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
        return [step for step, finished in self._scan().items() if finished]

    def newest(self) -> tuple[Folder, saves.Contents] | None:
        """Read the newest whole checkpoint, reporting any damaged one that is passed over."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.at(step), saves.read_save(self.at(step))
            except Damaged as error:
                if step == steps[0]:
                    raise Damaged(f"{error}, and there is no earlier checkpoint") from error
                say(f"{error}; using the checkpoint before it")
        return None

    def best(self, steps: Iterable[int] | None = None) -> int | None:
        """The step with the best score, by the metric last monitored; the earliest of equals."""
        found = {step: self._score(step) for step in (self.steps() if steps is None else steps)}
        scores = {step: s for step, s in found.items() if s and math.isfinite(s.value)}
        if not scores:
            return None
        last = scores[max(scores)]
        rivals = {step: s.value for step, s in scores.items() if s[:2] == last[:2]}
        return (min if last.mode == "min" else max)(rivals, key=rivals.__getitem__)

    def add(
        self, step: int, tree: Any, parts: Iterable[Any] = (), score: Score | None = None
    ) -> None:
        score = score or self._score(step)  # a step that is saved again keeps its score
        saves.write(self.at(step).url, tree, parts, label=score._asdict() if score else None)

    def rate(self, step: int, score: Score) -> None:
        saves.relabel(self.at(step), score._asdict())

    def prune(self, step: int, keep: int) -> None:
        """Of the checkpoints up to `step`, leave the last `keep` and the best."""
        earlier = {s: finished for s, finished in self._scan().items() if s <= step}
        steps = [s for s, finished in earlier.items() if finished]
        for old in sorted(set(earlier) - {*steps[-keep:], self.best(steps)}):
            saves.delete_save(self.at(old))

    def _scan(self) -> dict[int, bool]:
        found = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in self.folder.names())
        steps = sorted(int(match[1]) for match in found if match)
        return {step: saves.MANIFEST in self.at(step).names() for step in steps}

    def _score(self, step: int) -> Score | None:
        with suppress(Damaged, TypeError):
            return Score(**saves.read_manifest(self.at(step))["label"])
        return None


def read(path: Location) -> saves.Contents:
    """Verify a save, then return its tree and an iterator that loads its parts one at a time.

    A folder of checkpoints gives its newest whole one, and `<that folder>/best` its best one.
    """
    folder = Folder(path)
    names = folder.names()
    if saves.MANIFEST in names:
        return saves.read_save(folder)
    parent, name = posixpath.split(os.fspath(path).rstrip("/"))
    if name == "best" and not names and (series := Series(parent or ".")).steps():
        if (step := series.best()) is None:
            raise CheckpointError(
                f"no checkpoint in {series.folder} has a score: train with Checkpoint(monitor=...)"
            )
        return saves.read_save(series.at(step))
    if newest := Series(path).newest():
        return newest[1]
    raise CheckpointError(f"there is no saved model or checkpoint at {folder}")
