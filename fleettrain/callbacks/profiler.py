"""Where the time of a step goes."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import paddle

from fleettrain.callbacks.base import Around, Callback, StandIn
from fleettrain.core.state import State
from fleettrain.errors import check_counts
from fleettrain.utils.log import say

STAGES = ("data", "forward", "backward", "communication", "update")


class Profiler(Callback):
    """Prints each rank's milliseconds per step and stage when `fit` ends, and fills `ranks`.

    On a GPU, each stage waits for the device, which costs speed.

    Args:
        trace: a file to write a Chrome trace to.
        skip: the first steps, which are left out as warm-up.
        trace_steps: how many steps the trace holds.

    Attributes:
        ranks: for each rank, its milliseconds per step in each stage.
        slowest: the rank that the others wait for.
    """

    def __init__(
        self, trace: str | os.PathLike[str] | None = None, *, skip: int = 1, trace_steps: int = 200
    ) -> None:
        check_counts(0, skip=skip)
        check_counts(trace_steps=trace_steps)
        self.trace, self.skip, self.trace_steps = trace, skip, trace_steps
        self.ranks: list[dict[str, float]] = []
        self.slowest: int | None = None
        self._steps = -1  # measured so far; below zero while not measuring

    def on_fit_start(self, state: State) -> None:
        if self.trace and state.is_main:
            Path(self.trace).expanduser().parent.mkdir(parents=True, exist_ok=True)
        self._steps, self._seconds = -self.skip, dict.fromkeys(STAGES, 0.0)
        self._events: list[tuple[str, float, float, int]] = []
        self._inner = 0.0  # time of the stages inside the present one
        state.group.barrier()  # gives the ranks' traces one origin
        self._origin = time.perf_counter()

    def around_data(self, state: State) -> Around:
        return self._stage("data", state)

    def around_forward(self, state: State) -> Around:
        return self._stage("forward", state) if state.training else nullcontext()

    def for_static_graph(self, state: State) -> StandIn:
        return StandIn()  # the forward pass counts as part of backward

    def around_backward(self, state: State) -> Around:
        return self._stage("backward", state)

    def around_communication(self, state: State) -> Around:
        return self._stage("communication", state)

    def around_update(self, state: State) -> Around:
        return self._stage("update", state)

    def on_step_end(self, state: State) -> None:
        self._steps += 1

    def on_exception(self, state: State) -> None:
        self._steps = -1

    def on_fit_end(self, state: State) -> None:
        steps, self._steps = self._steps, -1
        own = {stage: 1000 * seconds / max(steps, 1) for stage, seconds in self._seconds.items()}
        counts, ranks, events = zip(*state.group.gather((steps, own, self._events)), strict=True)
        if max(counts) <= 0:
            return
        self.ranks = list(ranks)
        # Every rank takes equally long, so the slowest is the one that the others wait for.
        busy = [sum(stages.values()) - stages["communication"] for stages in ranks]
        self.slowest = busy.index(max(busy))
        if state.is_main:
            say(self._table(max(counts)))
            if self.trace:
                Path(self.trace).expanduser().write_text(json.dumps(_chrome_trace(events)))

    @contextmanager
    def _stage(self, name: str, state: State) -> Iterator[None]:
        if self._steps < 0:
            yield
            return
        began, outer, self._inner = _now(state), self._inner, 0.0
        yield
        seconds = _now(state) - began
        self._seconds[name] += seconds - self._inner
        self._inner = outer + seconds
        if self.trace and self._steps < self.trace_steps:
            self._events.append((name, began - self._origin, seconds, state.step + 1))

    def _table(self, steps: int) -> str:
        lines = [f"milliseconds per step, over {steps} steps"]
        lines.append("rank" + "".join(f"{stage:>15}" for stage in STAGES))
        for rank, stages in enumerate(self.ranks):
            mark = "  slowest" if rank == self.slowest and len(self.ranks) > 1 else ""
            lines.append(f"{rank:4}" + "".join(f"{stages[s]:15.2f}" for s in STAGES) + mark)
        return "\n".join(lines)


def _now(state: State) -> float:
    if state.device != "cpu":
        paddle.device.synchronize(state.device)
    return time.perf_counter()


def _chrome_trace(ranks: Any) -> dict[str, Any]:
    events = []
    for rank, stages in enumerate(ranks):
        row = {"pid": rank, "tid": 0}
        events.append({**row, "ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}})
        for name, began, seconds, step in stages:
            span = {"ts": began * 1e6, "dur": seconds * 1e6, "args": {"step": step}}
            events.append({**row, "ph": "X", "name": name, **span})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
