"""What the training benchmarks share: equal settings for every side, and the usual peers."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Side
from fleettrain.cpu.cores import own_cores
from fleettrain.cpu.tuning import mkl_cpu_type

_CPU = Path("/proc/cpuinfo").read_text()
MKL = mkl_cpu_type(_CPU)
#: The precisions that this CPU has instructions for. Emulated bfloat16 would compare nothing.
PRECISIONS = ["float32", *["bfloat16"] * bool({"avx512_bf16", "amx_bf16"} & set(_CPU.split()))]


def threads(count=None):
    """Variables that give any side the same number of threads."""
    count = str(count or own_cores())
    return dict.fromkeys(["FLEETTRAIN_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], count)


def cold(side):
    """`side` as it runs for the first time after an install, when it compiles its kernels."""
    return replace(side, name=f"{side.name}, first run", target=None, cold=True)


def paddle_sides(name, function, arguments, tuned, stock, extra=False):
    """A Paddle peer with the MKL setting where this CPU has one, and as an extra without it."""
    variables = threads()
    if not MKL or arguments["device"] != "cpu":
        return [Side(name, function, arguments, variables, target=tuned, extra=extra)]
    with_mkl = {**variables, "MKL_DEBUG_CPU_TYPE": MKL}
    return [
        Side(f"{name}, tuned", function, arguments, with_mkl, target=tuned, extra=extra),
        Side(f"{name}, stock", function, arguments, variables, target=stock, extra=True),
    ]


def timed(work):
    """The seconds that `work` takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def fit_with_lightning(net, make_optimizer, loader, epochs, device):
    """Train a classifier, logging loss and accuracy as fleettrain does. Returns both and time."""
    import lightning
    import torch

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            logits = self.net(batch[0])
            loss = torch.nn.functional.cross_entropy(logits, batch[1])
            accuracy = (logits.argmax(1) == batch[1]).float().mean()
            self.log_dict({"loss": loss, "accuracy": accuracy}, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=epochs, **quiet)
    seconds, _ = timed(lambda: trainer.fit(Classifier(), loader))
    return {"seconds": seconds, "loss": trainer.callback_metrics["loss"].item()}


def fit_with_paddle_model(net, optimizer, loader, epochs):
    """Train a classifier with `paddle.Model`. Returns the time and the last epoch's mean loss."""
    import paddle

    class MeanLoss(paddle.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.losses = []

        def on_train_batch_end(self, step, logs=None):
            self.losses.append(logs["loss"][0])

    model, mean = paddle.Model(net), MeanLoss()
    model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    seconds, _ = timed(lambda: model.fit(loader, epochs=epochs, log_freq=1000, callbacks=[mean]))
    return {"seconds": seconds, "loss": float(sum(mean.losses) / len(mean.losses))}
