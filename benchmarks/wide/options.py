"""`fit` with each callback and strategy, against `paddle.Model` with its nearest equivalent."""

from functools import partial

import paddle
from paddle.distributed.fleet.utils import recompute

from benchmarks.wide.work import Rows
from fleettrain import Trainer, callbacks, strategies


class Recomputed(paddle.nn.Sequential):
    def forward(self, x):
        token = paddle.empty([0])  # Paddle warns at every call unless an argument takes a gradient
        token.stop_gradient = False
        for index, layer in enumerate(self.children()):
            again = partial(recompute, lambda x, _, f=layer: f(x), use_reentrant=False)
            x = again(x, token) if index < 2 else layer(x)
        return x


class Averaged(paddle.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.pairs = [(p.detach().clone(), p.detach()) for p in self.model.parameters()]

    def on_train_batch_end(self, step, logs=None):
        for average, weight in self.pairs:
            average.lerp_(weight, 0.001)


class ToMLflow(paddle.callbacks.Callback):
    """Logs as often as ours does."""

    def __init__(self, store):
        from mlflow import MlflowClient

        self.client = MlflowClient(store)
        self.run = self.client.create_run("0").info.run_id

    def on_train_batch_end(self, step, logs=None):
        if step % 10 == 9:
            for name, value in ("loss", logs["loss"][0]), ("accuracy", logs["acc"]):
                self.client.log_metric(self.run, name, float(value), step=step)

    def on_train_end(self, logs=None):
        self.client.set_terminated(self.run)


def with_options(work, names):
    data, store = work.arrays(), f"sqlite:///{next(names)}.db"

    def ours(*callbacks, **options):
        Trainer(work.build(), callbacks=callbacks, **options).fit(data, batch_size=work.size)

    def theirs(net=None, **options):
        work.peer(net).fit(Rows(*data), batch_size=work.size, log_freq=1000, **options)

    def theirs_logged():
        theirs(callbacks=[paddle.callbacks.VisualDL(next(names))])

    def theirs_static():
        paddle.enable_static()
        try:
            with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
                theirs()
        finally:
            paddle.disable_static()

    cases = {
        "AMP": (lambda: ours(callbacks.AMP()), theirs),
        "Checkpoint": (
            lambda: ours(callbacks.Checkpoint(next(names))),
            lambda: theirs(save_dir=next(names)),
        ),
        "EarlyStopping": (lambda: ours(callbacks.EarlyStopping("loss")), theirs),
        "EMA": (lambda: ours(callbacks.EMA()), lambda: theirs(callbacks=[Averaged()])),
        "Profiler": (lambda: ours(callbacks.Profiler()), theirs),
        "Recompute": (
            lambda: ours(callbacks.Recompute(["0", "1"])),
            lambda: theirs(Recomputed(*work.build().children())),
        ),
        "MixUp": (lambda: ours(callbacks.MixUp()), theirs),
        "VisualDL": (lambda: ours(callbacks.VisualDL(next(names))), theirs_logged),
        "TensorBoard": (lambda: ours(callbacks.TensorBoard(next(names))), theirs_logged),
        "CSV": (lambda: ours(callbacks.CSV(next(names), every_steps=10)), theirs_logged),
        "MLflow": (
            lambda: ours(callbacks.MLflow(tracking_uri=store)),
            lambda: theirs(callbacks=[ToMLflow(store)]),
        ),
        "compile": (lambda: ours(compile=True), lambda: theirs(paddle.jit.to_static(work.build()))),
        "Static": (lambda: ours(strategy=strategies.Static()), theirs_static),
    }
    for name, sides in cases.items():
        yield f"fit, {name}", *sides
