"""LayerNorm of `residual + dropout(values)`. A task is `block` rows."""

from numpy import float32

from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import floats, sqrt
from fleettrain.cpu.kernels.vectors import ONE, ZERO, add, copy, dot, drop, fill, total


@compiled
def forward(
    task: int, thread: int, block: int, rows: int, width: int,
    values: int, residuals: int, weights: int, biases: int, epsilon: float, rate: float, seed: int,
    outputs: int, normals: int, scales: int,
) -> None:  # fmt: skip
    """The backward pass needs `normals`, before weight and bias, and each row's 1 / deviation."""
    weight, bias = floats(weights, 0), floats(biases, 0)
    for row in range(task * block, min(rows, (task + 1) * block)):
        start = row * width
        normal, output = floats(normals, start), floats(outputs, start)
        copy(normal, floats(values, start), width)
        if rate:
            drop(normal, width, rate, seed, start)
        add(normal, floats(residuals, start), width)
        mean = total(normal, width) / float32(width)
        for i in range(width):
            normal[i] -= mean
        scale = ONE / sqrt(dot(normal, normal, width) / float32(width) + epsilon)
        floats(scales, row)[0] = scale
        for i in range(width):
            normal[i] *= scale
            output[i] = normal[i] * weight[i] + bias[i]


@compiled
def backward(
    task: int, thread: int, block: int, rows: int, width: int,
    gradients: int, normals: int, scales: int, weights: int, rate: float, seed: int,
    of_values: int, of_residuals: int, of_weights: int, of_biases: int,
) -> None:  # fmt: skip
    """Each task writes a row of `of_weights` and of `of_biases`, which are still to be summed."""
    weight = floats(weights, 0)
    of_weight, of_bias = floats(of_weights, task * width), floats(of_biases, task * width)
    fill(of_weight, ZERO, width)
    fill(of_bias, ZERO, width)
    for row in range(task * block, min(rows, (task + 1) * block)):
        start, scale = row * width, floats(scales, row)[0]
        gradient, normal = floats(gradients, start), floats(normals, start)
        of_sum, of_value = floats(of_residuals, start), floats(of_values, start)
        add(of_bias, gradient, width)
        for i in range(width):
            of_weight[i] += gradient[i] * normal[i]
            of_sum[i] = gradient[i] * weight[i]
        mean = total(of_sum, width) / float32(width)
        along = dot(of_sum, normal, width) / float32(width)
        for i in range(width):
            of_sum[i] = (of_sum[i] - mean - normal[i] * along) * scale
        copy(of_value, of_sum, width)
        if rate:
            drop(of_value, width, rate, seed, start)
