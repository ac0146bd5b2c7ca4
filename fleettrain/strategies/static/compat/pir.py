"""The training program on Paddle 3, where fleet's static `minimize` raises a `TypeError`."""

import warnings
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, static
from paddle.optimizer import Optimizer

from fleettrain.strategies.static.compat import programs
from fleettrain.strategies.static.compat.programs import Halves


def differentiate(
    loss: Any, optimizer: Optimizer, pairs: Sequence[tuple[Tensor, Any]], ranks: int
) -> Halves:
    """Micro-batches add their gradients to sums, and the update averages those over the ranks."""
    variables = [variable for _, variable in pairs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tensor do not have 'place'")  # Paddle's own doing
        copy = programs.static_optimizer(optimizer, pairs)
        gradients = copy.backward(loss, parameters=variables)
    by_name = {variable.name: gradient for variable, gradient in gradients}
    trained = [parameter for parameter, _ in pairs if parameter.name in by_name]
    for parameter in trained:
        paddle._C_ops.add_(_sum_of(parameter), by_name[parameter.name])
    backward, update = static.default_main_program(), static.Program()

    with programs.building(update, static.Program()):
        with programs.capturing():
            pairs = [(parameter, programs.variable_of(parameter)) for parameter in trained]
        sums = [_sum_of(parameter) for parameter in trained]
        for total in sums if ranks > 1 else ():
            paddle.distributed.all_reduce(total)
        means = [total.scale(1 / ranks) if ranks > 1 else total for total in sums]
        programs.static_optimizer(optimizer, pairs)._apply_optimize(
            None, None, [(variable, mean) for (_, variable), mean in zip(pairs, means, strict=True)]
        )
        for total in sums:
            paddle._C_ops.fill_(total, 0.0)
    return Halves(backward, update, {_name(parameter): parameter for parameter in trained})


def _name(parameter: Tensor) -> str:
    return f"{parameter.name}@SUM"


def _sum_of(parameter: Tensor) -> Any:
    zero = paddle.nn.initializer.Constant(0)
    return paddle.pir.core.create_persistable_value(
        parameter.dtype, parameter.shape, _name(parameter), initializer=zero
    )
