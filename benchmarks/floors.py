"""The floor under a dense network's time: its float32 matrix products on MKL, and nothing else."""

from itertools import pairwise

from benchmarks import harness, peers


def products(sizes, rows, steps, input_gradient, device):
    import paddle

    from fleettrain.cpu import tuning

    tuning.tune()
    paddle.set_device(device)
    shapes = [([rows, a], [a, b], [rows, b]) for a, b in pairwise(sizes)]
    layers = [[paddle.randn(shape) for shape in layer] for layer in shapes]

    def loop():
        for _ in range(steps):
            for index, (x, weight, gradient) in enumerate(layers):
                paddle.matmul(x, weight)
                last = paddle.matmul(x, gradient, transpose_x=True)
                if index or input_gradient:
                    paddle.matmul(gradient, weight, transpose_y=True)
        last.numpy()  # which waits for a GPU

    return {"seconds": peers.timed(loop)[0]}


def side(sizes, rows, steps, device, input_gradient=False):
    job = {"sizes": sizes, "rows": rows, "steps": steps, "device": device}
    job["input_gradient"] = input_gradient
    return harness.Side("floor: the matrix products", products, job, peers.threads(), floor=True)
