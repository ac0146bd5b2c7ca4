"""What Paddle's own kernels take: bare steps on one ready batch, with no data, metric or check."""

from benchmarks import ctr, harness, mlp, peers, resnet


def bare_steps(work, device):
    import paddle

    from fleettrain.cpu import tuning

    tuning.tune()
    if work == "ResNet-50":
        net, optimizer = resnet.paddle_resnet(device)
        shape, steps = [resnet.BATCH, 3, 224, 224], resnet.ROWS // resnet.BATCH
    else:
        sizes, rows, steps = {
            "MLP": ([784, 256, 10], mlp.BATCH, mlp.EPOCHS * mlp.ROWS // mlp.BATCH),
            "CTR": ([*ctr.SIZES, 2], ctr.BATCH, ctr.ROWS // ctr.BATCH),
        }[work]
        net, shape = mlp.paddle_mlp(device, sizes), [rows, sizes[0]]
        optimizer = paddle.optimizer.Adam(1e-6, parameters=net.parameters(), use_multi_tensor=True)
    x, y = paddle.randn(shape), paddle.randint(0, 2, [shape[0], 1])
    x.stop_gradient = work != "CTR"  # there the table needs the input's gradient

    def loop():
        for _ in range(steps):
            paddle.nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)

    return {"seconds": peers.timed(loop)[0]}


def comparisons(options):
    if not options.extras:
        return
    device, same = {"device": options.device}, peers.threads()
    ours = {
        "MLP": (mlp.with_fleettrain, device),
        "CTR": (ctr.with_fleettrain, {**ctr.click_logs(options), **device}),
        "ResNet-50": (
            resnet.with_fleettrain,
            {"path": resnet.photo_list(options, resnet.ROWS), **device},
        ),
    }
    for work, (function, arguments) in ours.items():
        sides = [
            harness.Side("fleettrain", function, arguments, same),
            harness.Side("bare Paddle steps", bare_steps, {"work": work, **device}, same),
        ]
        yield harness.Comparison(f"Floor, {work}", sides)


if __name__ == "__main__":
    harness.main(comparisons)
