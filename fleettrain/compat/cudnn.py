"""What makes cuDNN fast: its search for algorithms, and channels last in float16."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from paddle import nn
from paddle.vision.models.resnet import BottleneckBlock

from fleettrain.compat.flags import flag_is_on, flag_on, has_flag

_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
# The layers that can take either layout, each with its attributes for channels last.
_LAYOUTS: dict[type, dict[str, object]] = {
    nn.Conv2D: {"_data_format": "NHWC", "_channel_dim": 3},
    nn.BatchNorm2D: {"_data_format": "NHWC"},
    nn.MaxPool2D: {"data_format": "NHWC"},
    nn.ReLU: {},
}


def _by_default(flag: str) -> AbstractContextManager[None]:
    """A user's own setting wins."""
    return flag_on(flag) if has_flag(flag) and flag not in os.environ else nullcontext()


def searching(model: nn.Layer) -> AbstractContextManager[None]:
    """Let cuDNN time its algorithms for each convolution in the block. Paddle keeps the winners.

    Paddle refuses that in deterministic mode. It also says that the winners may be wrong for a
    transposed convolution, which takes them from the same cache.
    """
    layers = model.sublayers(include_self=True)
    if flag_is_on("FLAGS_cudnn_deterministic") or any(isinstance(x, _TRANSPOSED) for x in layers):
        return nullcontext()
    return _by_default("FLAGS_cudnn_exhaustive_search")


def _within(body: Sequence[nn.Layer]) -> list[nn.Layer]:
    """`Layer.sublayers`, at a tenth of the cost."""
    layers = list(body)
    for layer in layers:
        layers.extend(layer._sub_layers.values())
    return layers


def _is_stock(layer: nn.Layer) -> bool:
    forward = type(layer).forward
    forward = getattr(forward, "stands_for", forward)  # ours differ only on the CPU
    known = type(layer) in _LAYOUTS or forward in (nn.Sequential.forward, BottleneckBlock.forward)
    return known and not (layer._forward_pre_hooks or layer._forward_post_hooks)


@contextmanager
def channels_last(body: Sequence[nn.Layer]) -> Iterator[None]:
    """Run layers that feed each other, in this order, with the channels last between them.

    Nothing changes if a layer of the script's own or a hook could see that. The weights keep
    their layout. Surround the backward pass too, which may run the layers again.
    """
    layers = _within(body)
    if not (layers and all(map(_is_stock, layers))):
        yield
        return
    changes = [(vars(layer), own) for layer in layers if (own := _LAYOUTS.get(type(layer)))]
    before = [{name: attributes[name] for name in own} for attributes, own in changes]
    with ExitStack() as stack:
        # Without this, Paddle transposes round every BatchNorm.
        stack.enter_context(_by_default("FLAGS_cudnn_batchnorm_spatial_persistent"))
        into = body[0].register_forward_pre_hook(lambda _, x: x[0].transpose([0, 2, 3, 1]))
        stack.callback(into.remove)
        out = body[-1].register_forward_post_hook(lambda _, x, y: y.transpose([0, 3, 1, 2]))
        stack.callback(out.remove)
        try:
            for attributes, own in changes:  # `patched` would cost a millisecond in each step
                attributes.update(own)
            yield
        finally:
            for (attributes, _), own in zip(changes, before, strict=True):
                attributes.update(own)
