"""`paddle.DataParallel` as a reducer of gradients that can be armed after the forward pass."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle


class _Parameters(paddle.nn.Layer):
    """What `paddle.DataParallel` wraps: the model's parameters, and a forward that does nothing.

    Passing the loss through it arms the reducer. So the ranks can decide whether to arm it after
    the real forward pass, when they know that each of them has a loss.
    """

    def __init__(self, parameters: list[paddle.Tensor]) -> None:
        super().__init__()
        self.held = paddle.nn.ParameterList(parameters)

    def forward(self, loss: Any) -> Any:
        return loss


class Reducer:
    """Averages gradients in buckets during a backward pass, and never waits for the device.

    Paddle's search for unused parameters does wait, at the end of every pass. Without it, the
    reducer expects every gradient, so one that the pass leaves out is given as zeros afterwards.
    Buckets leave in one fixed order, whichever branches the ranks take.
    """

    def __init__(self, parameters: list[paddle.Tensor], world_size: int) -> None:
        job = paddle.base.core.ParallelStrategy()  # by default, read from Paddle's variables
        job.nranks = world_size
        layer = _Parameters(parameters)
        self._wrapper = paddle.DataParallel(layer, job)
        del layer.held  # the reducer has their memory; this would keep them from being collected
        self._reached: set[int] = set()
        for index, parameter in enumerate(parameters):
            parameter._register_backward_hook(partial(self._reached.add, index))
        # It still searches in its first pass, and would leave out for good what that does not use.
        self._wrapper([parameter.sum() for parameter in parameters])
        _give_zeros(parameters)
        for parameter in parameters:
            parameter.clear_gradient(False)

    @contextmanager
    def armed(self, parameters: list[paddle.Tensor]) -> Iterator[list[paddle.Tensor]]:
        """Surround one backward pass. Afterwards the list has the parameters that it left out."""
        unused: list[paddle.Tensor] = []
        self._reached.clear()
        self._wrapper([])
        yield unused
        unused += [p for index, p in enumerate(parameters) if index not in self._reached]
        _give_zeros(unused)


def _give_zeros(parameters: list[paddle.Tensor]) -> None:
    if parameters:
        paddle.autograd.backward(parameters, [paddle.zeros_like(p) for p in parameters])


_REDUCERS: weakref.WeakValueDictionary[Any, Reducer] = weakref.WeakValueDictionary()


def reducer_for(parameters: list[paddle.Tensor], world_size: int) -> Reducer:
    """A reducer that lives as long as any of `parameters` does.

    Its hooks stay on them for good, and would use freed memory if it went first.
    """
    key = tuple((id(parameter), parameter.name) for parameter in parameters)
    if (reducer := _REDUCERS.get(key)) is None:
        _REDUCERS[key] = reducer = Reducer(parameters, world_size)
        for parameter in parameters:
            weakref.finalize(parameter, id, reducer).atexit = False
    return reducer
