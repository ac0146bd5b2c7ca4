"""The optimizer's sweeps over one parameter. A task is `block` of its values."""

from numpy import float32

from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import floats, sqrt
from fleettrain.cpu.kernels.vectors import ONE, ZERO, dot

# The moments of a weight that gets no gradients would decay to denormal numbers, which are slow.
_TINY = float32(1e-36)


@compiled
def squares(task: int, thread: int, block: int, size: int, values: int, sums: int) -> None:
    own = floats(values, task * block)
    floats(sums, task)[0] = dot(own, own, min(block, size - task * block))


@compiled
def adam(
    task: int, thread: int, block: int, size: int,
    weights: int, gradients: int, scale: float, decay: float, rate: float,
    firsts: int, seconds: int, kept: float, beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    """Clipping's `scale`, L2 `decay`, AdamW's decay to a share `kept`, and Adam."""
    start = task * block
    weight, gradient = floats(weights, start), floats(gradients, start)
    first, second = floats(firsts, start), floats(seconds, start)
    for i in range(min(block, size - start)):
        pull = gradient[i] * scale + weight[i] * decay
        mean = beta1 * first[i] + (ONE - beta1) * pull
        square = beta2 * second[i] + (ONE - beta2) * pull * pull
        weight[i] = weight[i] * kept - rate * (mean / (sqrt(square) + epsilon))
        first[i] = ZERO if abs(mean) < _TINY else mean
        second[i] = ZERO if square < _TINY else square


@compiled
def momentum(
    task: int, thread: int, block: int, size: int,
    weights: int, gradients: int, scale: float, decay: float, rate: float,
    velocities: int, kept: float, nesterov: int,
) -> None:  # fmt: skip
    """Clipping's `scale`, L2 `decay`, and a velocity of which a share is `kept`."""
    start = task * block
    weight, gradient = floats(weights, start), floats(gradients, start)
    velocity = floats(velocities, start)
    for i in range(min(block, size - start)):
        pull = gradient[i] * scale + weight[i] * decay
        moving = kept * velocity[i] + pull
        weight[i] -= rate * (pull + kept * moving if nesterov else moving)
        velocity[i] = ZERO if abs(moving) < _TINY else moving
