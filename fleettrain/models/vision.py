"""Image classifiers from paddle.vision, with the recipe that trains them from scratch."""

import math

import paddle
from paddle import nn
from paddle.vision.models import resnet, vgg

from fleettrain.core.recipe import Schedule
from fleettrain.errors import ConfigError

_WARM_UP_EPOCHS = 5
_STREAM_WARM_UP_STEPS = 500
# BatchNorm over the two or three rows that may end an epoch gives gradients thousands of times the
# usual size, and one such update would wreck the weights.
_MAX_GRADIENT_NORM = 10.0


class WarmUpCosine(paddle.optimizer.lr.LRScheduler):
    """A linear rise to `peak`, then half a cosine down to zero if the run's length is known."""

    def __init__(self, peak: float, schedule: Schedule) -> None:
        self.total = schedule.total_steps
        epoch = schedule.steps_per_epoch
        self.warm_up = _WARM_UP_EPOCHS * epoch if epoch else _STREAM_WARM_UP_STEPS
        if self.total is not None:
            self.warm_up = min(self.warm_up, self.total // 5)
        super().__init__(float(peak))

    def get_lr(self) -> float:
        step = self.last_epoch  # Paddle's name for the number of calls to step()
        if step < self.warm_up:
            return self.base_lr * (step + 1) / self.warm_up
        if self.total is None:
            return self.base_lr
        done = min(1, (step - self.warm_up) / max(1, self.total - self.warm_up))
        return self.base_lr * (1 + math.cos(math.pi * done)) / 2


class _Classifier(nn.Layer):
    """The recipe that the models share: SGD with momentum, at a rate that follows the batch."""

    lr_per_256_rows: float

    def _set_recipe(self, lr: float | None, momentum: float, weight_decay: float) -> None:
        if self.num_classes < 2:
            raise ConfigError(f"num_classes must be 2 or more, not {self.num_classes}")
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self.metrics = ["accuracy", "top5"] if self.num_classes > 5 else ["accuracy"]

    def make_optimizer(self, schedule: Schedule) -> paddle.optimizer.Optimizer:
        scaled = self.lr_per_256_rows * schedule.rows_per_step / 256
        return paddle.optimizer.Momentum(
            WarmUpCosine(scaled if self.lr is None else self.lr, schedule),
            self.momentum,
            parameters=self.parameters(),
            weight_decay=float(self.weight_decay),
            grad_clip=nn.ClipGradByGlobalNorm(_MAX_GRADIENT_NORM),
        )


class ResNet50(resnet.ResNet, _Classifier):
    """ResNet-50 v1.5, with the parameter names of `paddle.vision.models.resnet50`.

    `lr` is the peak learning rate. Left out, it is 0.1 for every 256 rows of an update.
    """

    lr_per_256_rows = 0.1
    recompute_layers = (resnet.BottleneckBlock,)

    def __init__(
        self,
        num_classes: int = 1000,
        *,
        lr: float | None = None,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
    ) -> None:
        super().__init__(resnet.BottleneckBlock, 50, num_classes=num_classes)
        self._set_recipe(lr, momentum, weight_decay)
        # Each block starts near the identity, or early gradients explode. The usual zero is too
        # near for small images: the strided shortcuts alone see only a corner of them.
        for block in self.sublayers():
            if isinstance(block, resnet.BottleneckBlock):
                nn.initializer.Constant(0.15)(block.bn3.weight)
        # With 2,048 features at full scale, the classifier overshoots and the early loss rises.
        nn.initializer.Constant(0.3)(self.layer4[0].downsample[1].weight)
        nn.initializer.Normal(std=0.01)(self.fc.weight)


class VGGStage(nn.Sequential):
    """The convolutions at one resolution and their pooling: the unit of recomputation."""


class VGG16(vgg.VGG, _Classifier):
    """VGG-16, by default with BatchNorm, without which it is slow to start learning.

    `lr` is the peak learning rate. Left out, it is 0.01 for every 256 rows of an update.
    """

    lr_per_256_rows = 0.01
    recompute_layers = (VGGStage,)

    def __init__(
        self,
        num_classes: int = 1000,
        *,
        batch_norm: bool = True,
        lr: float | None = None,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
    ) -> None:
        stages, layers = [], []
        for layer in vgg.make_layers(vgg.cfgs["D"], batch_norm).children():
            layers.append(layer)
            if isinstance(layer, nn.MaxPool2D):
                stages.append(VGGStage(*layers))
                layers = []
        super().__init__(nn.Sequential(*stages), num_classes)
        self._set_recipe(lr, momentum, weight_decay)
        nn.initializer.Normal(std=0.01)(self.classifier[-1].weight)
