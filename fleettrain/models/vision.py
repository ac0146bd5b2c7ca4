"""Image classifiers from paddle.vision, with the recipe that trains them from scratch."""

import os
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.vision.models import resnet, vgg

from fleettrain.core.recipe import Schedule
from fleettrain.core.weights import running_statistics
from fleettrain.cpu import rules
from fleettrain.cpu.images import recording
from fleettrain.errors import ConfigError, check_counts
from fleettrain.models import fine_tuning
from fleettrain.models.schedules import WarmUpCosine

# BatchNorm over the two or three rows that may end an epoch gives gradients thousands of times the
# usual size, and one such update would wreck the weights.
_MAX_GRADIENT_NORM = 10.0
# Adam's steps are absolute, and BatchNorm lets published weights have any scale: those of
# resnet50.a1_in1k are ten times the usual. So the rate for fine-tuning is a share of their size.
_FINE_TUNING_SHARE, _HEAD_SPEED = 0.01, 5.0
_RESNET, _VGG = resnet.ResNet.forward, vgg.VGG.forward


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


class BottleneckBlock(resnet.BottleneckBlock):
    """Paddle's block, which keeps to our CPU kernels when it is recomputed or has a hook."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if rules.applies(x):
            return recording.block(self, x)
        return resnet.BottleneckBlock.forward(self, x)

    forward.stands_for = resnet.BottleneckBlock.forward  # type: ignore[attr-defined]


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
        super().__init__(BottleneckBlock, 50, num_classes=num_classes)
        self._set_recipe(lr, momentum, weight_decay)
        # Each block starts near the identity, or early gradients explode. The usual zero is too
        # near for small images: the strided shortcuts alone see only a corner of them.
        for block in self.sublayers():
            if isinstance(block, resnet.BottleneckBlock):
                nn.initializer.Constant(0.15)(block.bn3.weight)
        # With 2,048 features at full scale, the classifier overshoots and the early loss rises.
        nn.initializer.Constant(0.3)(self.layer4[0].downsample[1].weight)
        nn.initializer.Normal(std=0.01)(self.fc.weight)
        #: What `from_pretrained` did not load. None for a model from the constructor.
        self.new_weights: list[str] | None = None
        #: The names of the published head's outputs, if it has stayed and has any.
        self.published_classes: list[str] | None = None
        self._frozen = False

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if rules.applies(x):
            return recording.network(self, _RESNET, x)
        return _RESNET(self, x)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        num_classes: int | None = None,
        *,
        freeze: bool = False,
        revision: str | None = None,
        seed: int = 0,
        **options: Any,
    ) -> "ResNet50":
        """timm's or Microsoft's ResNet-50, with a recipe for fine-tuning. It says what is new.

        Args:
            name_or_folder: a name on the Hugging Face Hub, or a folder with the same files.
            num_classes: the outputs of the head, which is new unless the published one has as
                many. Left out, the published head stays.
            freeze: train only the head, as after `freeze()`.
            revision: a branch, tag or commit on the Hub.
            seed: for the new weights.
            **options: AdamW's peak `lr`, which is five times as high for a new head, and its
                `weight_decay`. Left out, 1% of the size of the published weights, and 0.01.

        Example:
            >>> model = ResNet50.from_pretrained("timm/resnet50.a1_in1k", train.num_classes)
        """
        from fleettrain.models.pretrained import Published
        from fleettrain.models.pretrained_resnet import naming

        check_counts(2, num_classes=num_classes)
        if "momentum" in options:
            raise ConfigError("fine-tuning uses AdamW. For momentum, give the Trainer an optimizer")
        source = Published(name_or_folder, revision)
        name_of, weights = naming(source), source.weights()
        head = [name_of("fc.weight"), name_of("fc.bias")]
        own_classes = len(weights.get(head[0], ()))
        if not (num_classes or own_classes):
            raise ConfigError(f"{source.name} has no head. Pass num_classes= for a new one")
        model = cls(num_classes or own_classes, **{"weight_decay": 0.01, **options})
        keeps_head = model.num_classes == own_classes
        model.new_weights = [] if keeps_head else ["fc.weight", "fc.bias"]
        model.published_classes = source.classes() if keeps_head else None
        source.load(
            model,
            weights,
            name_of,
            new=model.new_weights,
            is_spare=lambda name: name in head or name.endswith(".num_batches_tracked"),
            seed=seed,
        )
        if model.lr is None:
            size = np.median([array.std() for array in weights.values() if array.ndim == 4])
            model.lr = float(f"{_FINE_TUNING_SHARE * size:.1g}")
        return model.freeze() if freeze else model

    def freeze(self, frozen: bool = True) -> "ResNet50":
        """Keep all but the head as it is, BatchNorm's statistics too. False undoes that."""
        self._frozen = frozen
        statistics = running_statistics(self)
        for path, parameter in self.named_parameters():
            if not path.startswith("fc.") and path not in statistics:
                parameter.stop_gradient = frozen
        self._set_norms(self.training and not frozen)
        return self

    def channels_last_layers(self) -> list[nn.Layer]:
        """What `AMP` may run with the channels last. A subclass may call these in other ways."""
        names = "conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4"
        return [getattr(self, name) for name in names if type(self) is ResNet50]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Set training mode, in which a frozen backbone's BatchNorm stays as in evaluation."""
        result = super().train(*args, **kwargs)
        if self._frozen:
            self._set_norms(False)
        return result

    def _set_norms(self, training: bool) -> None:
        for layer in self.sublayers():
            if isinstance(layer, nn.BatchNorm2D):
                layer.training = training

    def make_optimizer(self, schedule: Schedule) -> paddle.optimizer.Optimizer:
        if self.new_weights is None or self.lr is None:
            return super().make_optimizer(schedule)
        head = self.fc.parameters() if self.new_weights else []
        return fine_tuning.adamw(self, schedule, self.lr, self.weight_decay, head, _HEAD_SPEED)


class VGGStage(nn.Sequential):
    """The convolutions at one resolution and their pooling: the unit of recomputation."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if rules.applies(x):
            return recording.chain(self, x)
        return nn.Sequential.forward(self, x)

    forward.stands_for = nn.Sequential.forward  # type: ignore[attr-defined]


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

    def channels_last_layers(self) -> list[nn.Layer]:
        """What `AMP` may run with the channels last. A subclass may call these in other ways."""
        return [self.features] if type(self) is VGG16 else []

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if rules.applies(x):
            return recording.network(self, _VGG, x)
        return _VGG(self, x)
