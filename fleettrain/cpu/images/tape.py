"""A run of layers as one operation of Paddle's, which takes and gives ordinary float32 images."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from paddle import Tensor

from fleettrain.compat.kernels import empty
from fleettrain.cpu import onednn
from fleettrain.cpu.images.direct import channels_last
from fleettrain.cpu.onednn import Layout
from fleettrain.cpu.operation import Backward, operation


class Step:
    """One operation. An activation goes by the `id` of the step that makes it, or by `INPUT`."""

    def __init__(self, inputs: list[int], weights: list[Tensor]) -> None:
        self.inputs, self.weights = inputs, weights

    def forward(self, inputs: list[Tensor], weights: list[Tensor], keep: bool) -> Any:
        """The output, and the tensors for `backward`. Unless it must `keep` it, an input may go."""
        raise NotImplementedError

    def backward(self, gradients: list[Tensor], saved: list[Tensor], needs: list[bool]) -> Any:
        """Those of the inputs and the weights. `gradients` add up, and may be overwritten."""
        raise NotImplementedError


INPUT = 0


def _inward(image: Tensor, dtype: str) -> Tensor:
    n, c, h, w = image.shape
    layouts = Layout((n, c, h, w)), channels_last((n, h, w, c), dtype)
    return onednn.reorder(image, *layouts, empty([n, h, w, c], dtype))


def _outward(image: Tensor) -> Tensor:
    layout = channels_last(image.shape, onednn.dtype_of(image))
    return onednn.reorder(image, layout, Layout(layout.dims), empty(layout.dims))


class Tape:
    """The steps from `x` to the last one's output, with activations of type `dtype`."""

    def __init__(self, x: Tensor, dtype: str) -> None:
        self.x, self.dtype = x, dtype
        self.steps: list[Step] = []

    def run(self, twice: Backward | None = None) -> Tensor:
        """Compute the output, once. `twice` gives a second derivative, from the inputs."""
        given = [self.x, *(weight for step in self.steps for weight in step.weights)]
        del self.x

        def forward(trains: bool, *inputs: Tensor) -> list[Tensor]:
            self._find_needs(iter([trains and not each.stop_gradient for each in inputs]))
            return [*self._forward(*inputs), *(inputs if twice else ())]

        def backward(_: Any, gradient: Tensor, *kept: Tensor) -> list[Tensor | None]:
            return self._backward(gradient, [*kept[: sum(self._counts)]])

        again = twice and (lambda _, gradient, *kept: twice(gradient, *kept[sum(self._counts) :]))
        return operation("a convolutional network", forward, backward, *given, twice=again)

    def _find_needs(self, wanted: Iterator[bool]) -> None:
        """For each step, which of its inputs and weights take a gradient."""
        self._needs: list[list[bool]] = []
        flows = {INPUT: next(wanted)}
        for step in self.steps:
            self._needs.append(
                [flows[n] for n in step.inputs] + [next(wanted) for _ in step.weights]
            )
            flows[id(step)] = any(self._needs[-1])

    def _forward(self, x: Tensor, *all_weights: Tensor) -> list[Tensor]:
        """The output, and all that `_backward` needs."""
        remaining = iter(all_weights)
        values, kept, self._counts = {INPUT: _inward(x, self.dtype)}, [], []
        last_use = {name: step for step in self.steps for name in step.inputs}
        for step, needs in zip(self.steps, self._needs, strict=True):
            inputs = [values.pop(n) if last_use[n] is step else values[n] for n in step.inputs]
            weights, keep = [next(remaining) for _ in step.weights], any(needs)
            values[id(step)], saved = step.forward(
                inputs, weights, keep or step.inputs[0] in values
            )
            kept += saved * keep
            self._counts.append(len(saved) * keep)
        return [_outward(values[id(step)]), *kept]

    def _backward(self, gradient: Tensor, kept: list[Tensor]) -> list[Tensor | None]:
        """The gradients of the input and of each step's weights."""
        gradients = defaultdict(list, {id(self.steps[-1]): [_inward(gradient, self.dtype)]})
        found: list[Any] = []
        for step, needs, count in [*zip(self.steps, self._needs, self._counts, strict=True)][::-1]:
            saved = [kept.pop() for _ in range(count)][::-1]
            own = step.backward(gradients.pop(id(step)), saved, needs) if any(needs) else needs
            for name, each in itertools.compress(zip(step.inputs, own, strict=False), needs):
                gradients[name].append(each)
            found[:0] = own[len(step.inputs) :]
        parts = [*map(_outward, gradients[INPUT])]
        return [sum(parts[1:], parts[0]) if parts else None, *found]
