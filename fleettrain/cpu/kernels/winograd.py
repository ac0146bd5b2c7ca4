"""The transforms and the products of `cpu/images/winograd.py`."""

from numpy import float32, int32

from fleettrain.cpu.kernels.channels import WIDTH, load, spread, store, zeros
from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import call


@compiled
def transform(
    part: int, thread: int, run: int, image: int, points: int, plane: int, matrix: int, side: int,
    back: int, scratch: int, height: int, width: int, channels: int,
) -> None:  # fmt: skip
    """`matrix @ tile @ matrix.T` for some channels of one image, to the points or `back`."""
    down, across, runs = (height + 3) // 4, (width + 3) // 4, (channels + run - 1) // run
    n, start = part // runs, part % runs * run
    stop = min(channels, start + run)
    tile, halfway = 80 * WIDTH * thread, (80 * thread + 36) * WIDTH
    margin = 1 if side == 6 else 0
    before, after = (6, side) if back else (side, 6)
    for t in range(down * across):
        top, left = t // across * 4 - margin, t % across * 4 - margin
        for c in range(start, stop, WIDTH):
            at = (n * down * across + t) * channels + c
            corner = ((n * height + top) * width + left) * channels + c
            for i in range(before):
                for j in range(before):
                    value = zeros()
                    if back:
                        value = load(points, (6 * i + j) * plane + at, 0)
                    elif 0 <= top + i < height and 0 <= left + j < width:
                        value = load(image, corner + (i * width + j) * channels, 0)
                    store(scratch, tile + (6 * i + j) * WIDTH, 0, value)
            # Each round multiplies from the left, and transposes.
            for source, target in ((tile, halfway), (halfway, tile)):
                for j in range(before if source == tile else after):
                    a = b = d = e = f = g = zeros()
                    for i in range(before):
                        value = load(scratch, source + (6 * i + j) * WIDTH, 0)
                        a += spread(matrix, i) * value
                        b += spread(matrix, 6 + i) * value
                        d += spread(matrix, 12 + i) * value
                        e += spread(matrix, 18 + i) * value
                        f += spread(matrix, 24 + i) * value
                        g += spread(matrix, 30 + i) * value
                    row = target + 6 * j * WIDTH
                    store(scratch, row, 0, a)
                    store(scratch, row + WIDTH, 0, b)
                    store(scratch, row + 2 * WIDTH, 0, d)
                    store(scratch, row + 3 * WIDTH, 0, e)
                    store(scratch, row + 4 * WIDTH, 0, f)
                    store(scratch, row + 5 * WIDTH, 0, g)
            for i in range(after):
                for j in range(after):
                    value = load(scratch, tile + (6 * i + j) * WIDTH, 0)
                    if not back:
                        store(points, (6 * i + j) * plane + at, 0, value)
                    elif 0 <= top + i < height and 0 <= left + j < width:
                        pixel = corner + (i * width + j) * channels
                        if margin and ((i < 2 and top >= 0) or (j < 2 and left >= 0)):
                            value += load(image, pixel, 0)  # an earlier tile overlaps here
                        store(image, pixel, 0, value)


@compiled
def multiply(
    point: int, thread: int, sgemm: int, turn_a: int, turn_b: int, rows: int, columns: int,
    inner: int, a: int, plane_a: int, b: int, plane_b: int, c: int, plane_c: int,
) -> None:  # fmt: skip
    """One point's product, by CBLAS on this thread. A plane is the values of one point."""
    form = int32(101), int32(111 + turn_a), int32(111 + turn_b)
    sizes = int32(rows), int32(columns), int32(inner), float32(1)
    left = a + 4 * point * plane_a, int32(rows if turn_a else inner)
    right = b + 4 * point * plane_b, int32(inner if turn_b else columns), float32(0)
    call(sgemm, form + sizes + left + right + (c + 4 * point * plane_c, int32(columns)))
