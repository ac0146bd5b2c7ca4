"""The programs for one layout of batch."""

from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import wrap
from fleettrain.core.loss import StepOutput
from fleettrain.core.state import State
from fleettrain.errors import ConfigError, suggest
from fleettrain.strategies.engine import Context
from fleettrain.strategies.static import options
from fleettrain.strategies.static.compat import meta_optimizers, pir, programs
from fleettrain.strategies.static.compat.programs import Halves, Memory, Runner
from fleettrain.strategies.static.compat.strategy import copy_of_strategy
from fleettrain.strategies.static.trace import Trace, feed

_FACTOR = "loss_factor"


class Graph:
    """Builds without the other ranks, apart from a job's first graph on GPUs, which starts NCCL."""

    def __init__(self, context: Context, strategy: Any, memory: Memory, data: Any) -> None:
        state = context.state
        self._wishes = options.stand_ins(state)
        marked = [layer for wish in self._wishes for layer in wish.recompute]
        main, startup = programs.new_program(), programs.new_program()
        with programs.building(main, startup):
            self._trace = trace = Trace(context, data, marked)
            factor = paddle.static.data(_FACTOR, [], "float64")
            if trace.weight is not None:
                factor = factor * _as_double(trace.weight)
            loss = trace.loss.reshape([]) * factor.astype(trace.loss.dtype)
            if programs.PIR:
                halves = pir.differentiate(loss, state.optimizer, trace.pairs, state.world_size)
            else:
                halves = self._minimize(loss, state, strategy)
        self.gradients = list(halves.gradients)
        trained = list(halves.gradients.values())
        self.dtype = trained[0].dtype
        memory.lend(trace.tensors | programs.optimizer_slots(state.optimizer, trained))
        if programs.PIR:
            for name in halves.gradients.keys() - memory.tensors.keys():
                memory.lend({name: paddle.zeros_like(halves.gradients[name])})
        else:
            memory.start(startup)
        self.states_weight = trace.weight is not None
        self._memory, self._seeds = memory, halves.seeds
        self.differentiate = Runner(halves.differentiate, memory, trace.fetch)
        self.update = Runner(halves.update, memory)

    def _minimize(self, loss: Any, state: State, strategy: Any) -> Halves:
        strategy = copy_of_strategy(strategy)
        for amp in (wish.amp for wish in self._wishes if wish.amp):
            strategy.amp_configs = dict(amp)  # a checkpoint may have brought another loss scale
        if strategy.recompute:
            known = loss.block.vars
            for name in (names := strategy.recompute_configs["checkpoints"]):
                if name not in known:
                    raise ConfigError(f"unknown checkpoint {name!r}. {suggest(name, known)}")
            more = [name for name in self._trace.borders if name not in names]
            strategy.recompute_configs = {"checkpoints": more}
        return meta_optimizers.minimize(
            loss,
            state.optimizer,
            self._trace.pairs,
            strategy,
            state.rank,
            state.world_size,
            on_cpu=state.device == "cpu",
        )

    def run(self, data: Any, factor: float) -> StepOutput:
        """Forward and backward, for the loss times `factor` and times any weight that it states."""
        for name in self._seeds:
            self._memory.put(name, np.random.randint(1, 2**31, 1, np.int32))
        inputs = {**feed(data), _FACTOR: wrap(np.array(factor, np.float64))}
        return self._trace.outcome(self.differentiate(inputs))


def _as_double(weight: Any) -> Any:
    if programs.is_variable(weight):
        return weight.detach().astype("float64").reshape([])
    return float(weight)
