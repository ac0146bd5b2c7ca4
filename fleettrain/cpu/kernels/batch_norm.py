"""The passes of `cpu/images/norm.py`. A part is `each` pixels, and `half` means bfloat16."""

from numpy import float32, sqrt

from fleettrain.cpu.kernels.channels import WIDTH, load, store, where_positive
from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import floats


@compiled
def moments(
    part: int, thread: int, half: int, pixels: int, channels: int, each: int,
    x: int, sums: int,
) -> None:  # fmt: skip
    start, stop, own = part * each, min(pixels, (part + 1) * each), 3 * part * channels
    # Sums are taken round one of the pixels, so that a large mean does not swamp the variance.
    for c in range(0, channels, WIDTH):
        store(sums, own + c, 0, load(x, (start + stop) // 2 * channels + c, half))
    first, second = own + channels, own + 2 * channels
    for pixel in range(start, stop):
        for c in range(0, channels, WIDTH):
            value = load(x, pixel * channels + c, half) - load(sums, own + c, 0)
            store(sums, first + c, 0, load(sums, first + c, 0) + value)
            store(sums, second + c, 0, load(sums, second + c, 0) + value * value)


@compiled
def find_terms(
    part: int, thread: int, channels: int, means: int, variances: int, gains: int, shifts: int,
    epsilon: float, running_means: int, running_variances: int, momentum: float, out: int,
) -> None:  # fmt: skip
    """Rows of the mean, the scale, the shift and 1 / deviation. It updates any running values."""
    for c in range(channels):
        mean, variance = floats(means, c)[0], floats(variances, c)[0]
        inverse = float32(1) / sqrt(variance + epsilon)
        own = floats(out, c)
        own[0], own[channels] = mean, floats(gains, c)[0] * inverse
        own[2 * channels], own[3 * channels] = floats(shifts, c)[0], inverse
        if running_means:
            first, second = floats(running_means, c), floats(running_variances, c)
            first[0] = first[0] * momentum + mean * (float32(1) - momentum)
            second[0] = second[0] * momentum + variance * (float32(1) - momentum)


@compiled
def affine(
    part: int, thread: int, half: int, pixels: int, channels: int, each: int,
    x: int, terms: int, other: int, weighted: int, relu: int, y: int,
) -> None:  # fmt: skip
    for pixel in range(part * each, min(pixels, (part + 1) * each)):
        for c in range(0, channels, WIDTH):
            i = pixel * channels + c
            value = load(x, i, half) - load(terms, c, 0)
            value = value * load(terms, channels + c, 0) + load(terms, 2 * channels + c, 0)
            if weighted:
                value += load(other, i, half) * load(terms, 3 * channels + c, 0)
            elif other:
                value += load(other, i, half)
            store(y, i, half, where_positive(value, value) if relu else value)


@compiled
def gradient_sums(
    part: int, thread: int, half: int, pixels: int, channels: int, each: int,
    x: int, terms: int, gradient: int, other: int, y: int, relu: int, sums: int,
) -> None:  # fmt: skip
    first, second = 2 * part * channels, (2 * part + 1) * channels
    for pixel in range(part * each, min(pixels, (part + 1) * each)):
        for c in range(0, channels, WIDTH):
            i = pixel * channels + c
            value, centred = load(gradient, i, half), load(x, i, half) - load(terms, c, 0)
            if other:
                value += load(other, i, half)
            if y:
                value = where_positive(load(y, i, half), value)
            elif relu:  # working out the output again is quicker than reading it
                again = centred * load(terms, channels + c, 0) + load(terms, 2 * channels + c, 0)
                value = where_positive(again, value)
            if other or relu:
                store(gradient, i, half, value)
            store(sums, first + c, 0, load(sums, first + c, 0) + value)
            store(sums, second + c, 0, load(sums, second + c, 0) + value * centred)
