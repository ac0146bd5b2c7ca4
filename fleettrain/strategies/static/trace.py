"""From the user's model and one batch to the forward part of a Program."""

import random
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import paddle

from fleettrain.compat.buffers import has_memory
from fleettrain.compat.optimizers.state import parameters_of
from fleettrain.compat.tensors import assign, to_numpy, wrap
from fleettrain.core import seeding
from fleettrain.core.loss import StepOutput
from fleettrain.core.objective import Objective
from fleettrain.data.plan import Batch
from fleettrain.errors import ConfigError, DataError
from fleettrain.strategies.engine import Context
from fleettrain.strategies.static.compat import programs
from fleettrain.strategies.static.compat.guards import buffers_kept, guarded, is_paddle
from fleettrain.utils import tree
from fleettrain.utils.log import say
from fleettrain.utils.patching import patched

T = TypeVar("T")
_KEPT = 32


def _layout(data: Any) -> str:
    """All that a trace takes from a batch: its structure, shapes, types and plain values."""
    return repr(
        tree.map_leaves(lambda v: (v.shape, v.dtype) if isinstance(v, paddle.Tensor) else v, data)
    )


def feed(data: Any) -> dict[str, paddle.Tensor]:
    tensors = (leaf for leaf in tree.leaves(data) if isinstance(leaf, paddle.Tensor))
    return {f"input_{index}": tensor for index, tensor in enumerate(tensors)}


def without_unused(batches: list[Batch], objective: Objective) -> list[Batch]:
    """A field that nothing reads, such as a row's name, must not make each batch a new layout."""
    return [batch._replace(data=objective.used(batch.data)) for batch in batches]


class Traces(Generic[T]):
    """Builds a graph for each layout of batch and state of the model, and keeps the recent ones."""

    def __init__(self, context: Context, build: Callable[[Any], T]) -> None:
        self._context, self._build = context, build
        self._layers = context.objective.sublayers()
        self._parameters = context.objective.parameters()
        self._graphs: dict[Any, T] = {}
        self._warned = False

    def get(self, data: Any) -> T:
        modes = [layer.training for layer in self._layers]
        key = _layout(data), *modes, *(p.stop_gradient for p in self._parameters)
        if not self._graphs:
            _rehearse(self._context, data)
        graph = self._graphs.pop(key, None) or self._build(data)
        self._graphs[key] = graph
        if len(self._graphs) > _KEPT:
            del self._graphs[next(iter(self._graphs))]
            if not self._warned:
                say(f"Static traces each of over {_KEPT} batch shapes anew; pad to fewer lengths")
                self._warned = True
        return graph


class Trace:
    """The forward pass, added to the program that is being built.

    Shapes are exact. With a free dimension, `x.shape[0]` would be -1 and arithmetic on it wrong.
    """

    def __init__(self, context: Context, data: Any, marked: Iterable[paddle.nn.Layer] = ()) -> None:
        state, objective = context.state, context.objective
        inputs = (paddle.static.data(name, t.shape, t.dtype) for name, t in feed(data).items())
        batch = tree.map_leaves(lambda v: next(inputs) if isinstance(v, paddle.Tensor) else v, data)
        trainable = [p for p in parameters_of(state.optimizer) if not p.stop_gradient]
        #: The names of what goes into and comes out of the `marked` layers.
        self.borders: list[str] = []
        with ExitStack() as stack:
            for layer in marked:
                stack.callback(layer.register_forward_post_hook(self._mark).remove)
            stack.enter_context(patched(objective, "compiles", False))
            with _explained(state.model), programs.capturing() as found, guarded(objective):
                self.pairs = [(p, programs.variable_of(p)) for p in trainable]
                outcome = objective(batch)
        self.tensors = {tensor.name: tensor for tensor, _ in found}
        self.loss, self.weight = outcome.loss, outcome.weight
        if all(name in ("loss", "val_loss") for name in state.metric_names):
            outcome = outcome._replace(output=None, label=None)  # no need to copy them out
        self._outcome, self._on_cpu = outcome, state.device == "cpu"
        self.fetch = [
            programs.kept(leaf) for leaf in tree.leaves(outcome) if programs.is_variable(leaf)
        ]

    def _mark(self, layer: paddle.nn.Layer, inputs: Any, outputs: Any) -> None:
        for leaf in tree.leaves((inputs, outputs)):
            if programs.is_variable(leaf) and not leaf.is_data and leaf.name not in self.borders:
                self.borders.append(leaf.name)

    def outcome(self, fetched: Iterable[np.ndarray]) -> StepOutput:
        """What a run gave, from the values of `fetch`."""
        values = map(wrap if self._on_cpu else paddle.to_tensor, fetched)
        return tree.map_leaves(
            lambda leaf: next(values) if programs.is_variable(leaf) else leaf, self._outcome
        )


@contextmanager
def statistics_kept(model: paddle.nn.Layer) -> Iterator[None]:
    """Undo what a forward pass does to the model."""
    tensors = [*(p for p in model.parameters() if p.stop_gradient), *model.buffers()]
    before = [(tensor, to_numpy(tensor)) for tensor in tensors if has_memory(tensor)]
    with buffers_kept(model):
        yield
    for tensor, value in before:
        assign(tensor, value)


def _rehearse(context: Context, data: Any) -> None:
    """One dynamic forward pass that leaves no mark, in which unfit data gets its usual error."""
    randomness = paddle.get_rng_state()
    with (
        statistics_kept(context.state.model),
        seeding.generators_kept(),
        patched(context.objective, "compiles", False),
        paddle.no_grad(),
    ):
        context.objective(data)
    paddle.set_rng_state(randomness)


def _generators() -> Any:
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


@contextmanager
def _explained(model: paddle.nn.Layer) -> Iterator[None]:
    """Turn a failure to trace into an error that names the user's line."""
    before, name = _generators(), type(model).__name__
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, DataError) and error.__cause__ else error
        if isinstance(cause, (ConfigError, DataError)):
            raise
        frames = traceback.walk_tb(cause.__traceback__)
        frame = traceback.StackSummary.extract(
            (frame, line) for frame, line in frames if not is_paddle(frame.f_globals["__name__"])
        )[-1]
        reason = next((line.strip() for line in str(cause).splitlines() if line.strip()), "")
        raise ConfigError(
            f"Static cannot trace {name} at {frame.filename}:{frame.lineno}, `{frame.line}`: "
            f"{type(cause).__name__}: {reason}\nA traced tensor has no values to read and "
            "cannot be changed in place, and a constant tensor must be an attribute of a layer. "
            "The default strategy has no such limits."
        ) from error
    if _generators() != before:
        raise ConfigError(
            f"{name} draws from Python's or numpy's random numbers, and a static graph would "
            "repeat the first draw for ever. Use Paddle's, such as paddle.rand."
        )
