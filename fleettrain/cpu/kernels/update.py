"""The optimizer's sweeps over all parameters. A task is a piece of one of them.

`pieces` has a parameter's number, a start and a count for each task. `gradients` has an address for
each parameter, and `tensors` has those of each parameter and its state. `factors` has, for each,
its factor on the learning rate, whether it is clipped, and whether AdamW decays it.
"""

from typing import Any

from numpy import float32

from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import floats, integers, sqrt
from fleettrain.cpu.kernels.vectors import ONE, ZERO, dot

# The moments of a weight that gets no gradients would decay to denormal numbers, which are slow.
_TINY = float32(1e-36)


@compiled
def _piece(task: int, pieces: int, gradients: int) -> Any:
    piece = integers(pieces, 3 * task)
    return piece[0], piece[1], piece[2], floats(integers(gradients, piece[0])[0], piece[1])


@compiled
def squares(task: int, thread: int, pieces: int, gradients: int, sums: int) -> None:
    _, _, count, gradient = _piece(task, pieces, gradients)
    floats(sums, task)[0] = dot(gradient, gradient, count)


@compiled
def adam(
    task: int, thread: int, pieces: int, gradients: int, tensors: int, factors: int,
    scale: float, decay: float, rate: float,
    beta1: float, beta2: float, epsilon: float, shrink: float,
) -> None:  # fmt: skip
    """Clipping's `scale`, L2 `decay`, AdamW's `shrink`, and Adam."""
    number, start, count, gradient = _piece(task, pieces, gradients)
    own, factor = integers(tensors, 5 * number), floats(factors, 3 * number)
    weight, first, second = floats(own[0], start), floats(own[1], start), floats(own[2], start)
    share, kept = scale if factor[1] else ONE, ONE - rate * factor[0] * shrink * factor[2]
    unbiased = sqrt(ONE - floats(own[4], 0)[0])
    step, least = rate * factor[0] * unbiased / (ONE - floats(own[3], 0)[0]), epsilon * unbiased
    for i in range(count):
        pull = gradient[i] * share + weight[i] * decay
        mean = beta1 * first[i] + (ONE - beta1) * pull
        square = beta2 * second[i] + (ONE - beta2) * pull * pull
        weight[i] = weight[i] * kept - step * (mean / (sqrt(square) + least))
        first[i] = ZERO if abs(mean) < _TINY else mean
        second[i] = ZERO if square < _TINY else square


@compiled
def powers(task: int, thread: int, count: int, tensors: int, beta1: float, beta2: float) -> None:
    """Count the step that `adam` has taken, for all `count` parameters."""
    for number in range(count):
        own = integers(tensors, 5 * number)
        floats(own[3], 0)[0] *= beta1
        floats(own[4], 0)[0] *= beta2


@compiled
def momentum(
    task: int, thread: int, pieces: int, gradients: int, tensors: int, factors: int,
    scale: float, decay: float, rate: float, kept: float, nesterov: int,
) -> None:  # fmt: skip
    """Clipping's `scale`, L2 `decay`, and a velocity of which a share is `kept`."""
    number, start, count, gradient = _piece(task, pieces, gradients)
    own, factor = integers(tensors, 2 * number), floats(factors, 3 * number)
    weight, velocity = floats(own[0], start), floats(own[1], start)
    share, step = scale if factor[1] else ONE, rate * factor[0]
    for i in range(count):
        pull = gradient[i] * share + weight[i] * decay
        moving = kept * velocity[i] + pull
        weight[i] -= step * (pull + kept * moving if nesterov else moving)
        velocity[i] = ZERO if abs(moving) < _TINY else moving
