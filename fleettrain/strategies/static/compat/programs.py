"""Tracing a live dynamic-graph model into a Program, and running that on the model's own memory."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, static
from paddle.base import framework
from paddle.base.dygraph import base as dygraph
from paddle.optimizer import Optimizer

from fleettrain.compat.buffers import has_memory
from fleettrain.compat.flags import flag_on
from fleettrain.compat.optimizers.state import create_state
from fleettrain.compat.tensors import blank, for_executor

#: Paddle 3 builds programs in a new form, which fleet's static optimizers cannot rewrite.
PIR = bool(paddle.framework.use_pir_api())

#: The learning rate's name in a program. Paddle's server looks for exactly this one.
RATE = "learning_rate_0"

# Every optimizer with a static form uses the `step` of one of these.
_OPTIMIZERS = ("Optimizer", "Adam", "AdamW")


class Halves(NamedTuple):
    """A training program, cut before the update so that a bad step can be left unapplied."""

    differentiate: Any  # forward and backward, once for each batch
    update: Any
    gradients: dict[str, Tensor]  # the variables that the halves share, each with its parameter
    seeds: Sequence[str] = ()  # variables that need a random int32 before each batch


def static_mode() -> Any:
    """Unlike `enable_static` and `disable_static`, this keeps the device and the gradient mode."""
    return framework._dygraph_guard(None)


@contextmanager
def building(main: Any, startup: Any) -> Iterator[None]:
    """Add to these programs. Names start afresh, so all traces of a model agree on them."""
    with static_mode(), paddle.utils.unique_name.guard(), static.program_guard(main, startup):
        yield


def new_program() -> Any:
    with static_mode():
        return static.Program()


@contextmanager
def capturing() -> Iterator[list[tuple[Tensor, Any]]]:
    """Let dynamic tensors stand in the program. Afterwards the list holds each with its variable.

    This is how `to_static` treats parameters. Outside it, such a tensor may crash the process.
    """
    program = static.default_main_program()
    found: list[tuple[Tensor, Any]] = []
    guard = getattr(dygraph, "to_static_mode_guard", None) or dygraph._to_static_mode_guard_
    try:
        with guard(True):
            yield found
    finally:
        if PIR:
            from paddle.jit.dy2static import parameter_recorder as recorder

            recorder._global_inplace_map.pop(program)
            found += zip(*recorder._global_parameter_recorder.pop(program), strict=True)
        else:
            translator = paddle.jit.dy2static.program_translator.ProgramTranslator.get_instance()
            tensors = translator._params_recorder.pop(program)
            found += [(t, program.global_block().var(t.name)) for t in tensors]


def variable_of(tensor: Tensor) -> Any:
    """While capturing: the variable that stands for `tensor`."""
    return dygraph._convert_into_variable(tensor)


def is_variable(value: Any) -> bool:
    return isinstance(value, paddle.pir.Value if PIR else static.Variable)


def kept(variable: Any) -> Any:
    """A copy to fetch. The original's memory may be reused by a later operation."""
    result = paddle.assign(variable.detach())
    if not PIR:
        result.persistable = True
    return result


def unsupported_in(optimizer: Optimizer) -> str | None:
    """What, if anything, a program would do differently from `optimizer.step()`."""
    step = getattr(optimizer.step, "__func__", None)
    if step not in [getattr(paddle.optimizer, name).step for name in _OPTIMIZERS]:
        return f"{type(optimizer).__name__}'s own step()"
    if isinstance(optimizer._parameter_list[0], dict):
        return "parameter groups"
    if any(p.dtype in (paddle.float16, paddle.bfloat16) for p in optimizer._parameter_list):
        return "16-bit parameters"
    return None


def has_weight_decay(optimizer: Optimizer) -> bool:
    return bool(optimizer.regularization or getattr(optimizer, "_regularization_coeff", 0))


def static_optimizer(optimizer: Optimizer, pairs: Sequence[tuple[Tensor, Any]]) -> Optimizer:
    """A copy of `optimizer` without state, for the variables that stand for its parameters."""
    for parameter, variable in pairs:
        for name in ("optimize_attr", "regularizer", "need_clip"):  # Paddle 3 forgets these
            setattr(variable, name, getattr(parameter, name))
    variables = [variable for _, variable in pairs]
    result, clip = copy.copy(optimizer), copy.copy(optimizer._grad_clip)
    if PIR and isinstance(
        clip, paddle.nn.ClipGradByValue
    ):  # it has no form for Paddle 3's programs
        clip._pir_clip = clip._dygraph_clip
    vars(result).update(
        _parameter_list=variables,
        _param_groups=variables,
        _learning_rate=float(optimizer.get_lr()),
        _learning_rate_map={},
        _grad_clip=clip,
        _use_multi_tensor=False,
        _accumulators=defaultdict(dict),
        _accumulators_holder={},
        _auxiliary_vars={},
        _opti_name_list=[],
        _already_create_accumulator=set(),
        _already_create_accumulater=set(),  # as Paddle 2.6 spells it
    )
    return result


def optimizer_slots(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    """The dynamic optimizer's state for `parameters`, by the names that it has in a program."""
    create_state(optimizer, parameters)
    return {
        f"{parameter.name}_{slot}_0": owners[parameter.name]
        for slot, owners in optimizer._accumulators.items()
        for parameter in parameters
    }


def _empty(scope: Any, names: set[str]) -> None:
    """Paddle never frees a scope, so at least its tensors must go."""
    scope.erase(list(names))
    scope.drop_kids()


class Memory:
    """The scope of a run. Its variables lie in the memory of dynamic tensors, so none is copied."""

    def __init__(self) -> None:
        self.scope = static.Scope()
        self.names: set[str] = set()
        weakref.finalize(self, _empty, self.scope, self.names).atexit = False
        self.place = framework._current_expected_place()
        self.tensors: dict[str, Tensor] = {}
        self._rate: float | None = None

    def _dense(self, name: str) -> Any:
        self.names.add(name)
        return self.scope.var(name).get_tensor()

    def put(self, name: str, value: Any) -> None:
        """Give the variable a copy of `value`, on the host."""
        self._dense(name).set(np.asarray(value), paddle.CPUPlace())

    def set_rate(self, rate: float, dtype: Any) -> None:
        if rate != self._rate:
            self._rate = rate
            self.lend({RATE: paddle.full([], rate, dtype)})

    def get(self, name: str, sparse: bool = False) -> Tensor:
        """A dynamic tensor over the variable's memory or, if it is `sparse`, over its rows."""
        held = (
            self.scope.var(name).get_selected_rows().get_tensor() if sparse else self._dense(name)
        )
        tensor = blank()
        tensor.get_tensor()._share_data_with(held)
        return tensor

    def lend(self, tensors: dict[str, Tensor] | None = None) -> None:
        """Share `tensors`, or all again: an operation may have moved its output since."""
        for name, tensor in (self.tensors if tensors is None else tensors).items():
            variable = self._dense(name)
            if has_memory(tensor):
                variable._share_data_with(tensor.get_tensor())
                self.tensors[name] = tensor

    def take_back(self) -> None:
        for name, tensor in self.tensors.items():
            tensor.get_tensor()._share_data_with(self._dense(name))

    def start(self, startup: Any) -> None:
        """Run a start-up program of Paddle 2.6, for the variables that have no value yet."""
        scratch = Memory()
        Runner(startup, scratch)()
        for op in startup.global_block().ops:
            for name in op.output_arg_names if op.type in ("fill_constant", "assign") else ():
                if name not in self.tensors and not self.scope.find_var(name):
                    self._dense(name)._share_data_with(scratch._dense(name))


class Runner:
    """Runs one program, and leaves the process in dynamic mode.

    `Executor.run` looks the compiled program up on every call, on Paddle 3 by printing all of it.
    So this asks the Executor for that once.
    """

    def __init__(self, program: Any, memory: Memory, fetch: Sequence[Any] = ()) -> None:
        self.program, self._memory, self._fetch = program, memory, list(fetch)
        self._compiled: Any = None

    def __call__(self, feed: dict[str, Tensor] | None = None) -> list[np.ndarray]:
        feed = {name: for_executor(tensor.contiguous()) for name, tensor in (feed or {}).items()}
        dense = {name: tensor.get_tensor() for name, tensor in feed.items()}
        self._compiled = self._compiled or self._compile(dense)
        for column, (name, tensor) in enumerate(dense.items()):
            slot = (name, 0) if PIR else ("feed", column)
            paddle.base.core.set_feed_variable(self._memory.scope, tensor, *slot)
        # On this thread, as `to_static` runs: handing over to a pool costs more than a small step.
        with flag_on("FLAGS_enable_pir_in_executor_trace_run") if PIR else nullcontext():
            fetched = self._compiled[1].run(list(dense), False)
        return [np.array(tensor) for tensor in fetched]

    def _compile(self, feed: dict[str, Any]) -> Any:
        place, scope = self._memory.place, self._memory.scope
        with static_mode():
            cache = static.Executor(place)._executor_cache
            arguments = self.program, feed, self._fetch, "feed", "fetch", place, scope
            if PIR:
                return cache.get_pir_program_and_executor(*arguments, None)
            self._memory.names.update(self.program.global_block().vars, ["feed", "fetch"])
            return cache.get_program_and_executor(*arguments)
