"""BatchNorm on statistics that are summed over the ranks.

Paddle's `SyncBatchNorm` has no CPU kernel, and its exchange is inside the kernel, where a rank
without rows cannot take part. `convert_sync_batchnorm` also replaces the user's layers. So this
works inside the layers that are there, with ordinary operations.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn.layer.norm import _BatchNormBase

from fleettrain.utils.patching import patched

Total = Callable[[Tensor], Tensor]


class _Summed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, values: Tensor, total: Total) -> Tensor:
        context.total = total
        return total(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return context.total(gradient)


def _normalize(layer: nn.Layer, x: Tensor, total: Total) -> Tensor:
    layout = layer._data_layout if isinstance(layer, nn.BatchNorm) else layer._data_format
    channel = 1 if layout[1] == "C" else x.ndim - 1
    axes = [axis for axis in range(x.ndim) if axis != channel]
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    wide = x if x.dtype in (paddle.float32, paddle.float64) else x.astype("float32")

    # Sums are taken round this rank's own mean and joined in float64, so that nothing cancels.
    centre = wide.detach().mean(axes)
    centred, centre = wide - centre.reshape(shape), centre.astype("float64")
    first, second = (part.sum(axes).astype("float64") for part in (centred, centred.square()))
    count = paddle.full_like(centre, x.size // x.shape[channel])
    own = [count, first + count * centre, second + (2 * first + count * centre) * centre]
    count, first, second = _Summed.apply(paddle.stack(own), total).unbind()
    mean = first / count
    variance = (second / count - mean.square()).clip(min=0)
    with paddle.no_grad():
        for running, value in ((layer._mean, mean), (layer._variance, variance)):
            running.scale_(layer._momentum).add_(
                value.astype(running.dtype) * (1 - layer._momentum)
            )

    scale = (variance + layer._epsilon).rsqrt().astype(wide.dtype)
    scale = scale if layer.weight is None else scale * layer.weight.astype(wide.dtype)
    shift = (centre - mean).astype(wide.dtype) * scale
    shift = shift if layer.bias is None else shift + layer.bias.astype(wide.dtype)
    output = (centred * scale.reshape(shape) + shift.reshape(shape)).astype(x.dtype)
    activation = getattr(layer, "_act", None)
    return getattr(nn.functional, activation)(output) if activation else output


@contextmanager
def shared_statistics(model: nn.Layer, active: Callable[[], bool], total: Total) -> Iterator[None]:
    """While `active()`, the model's BatchNorm layers pass their sums through `total`."""

    layers = {id(layer) for layer in model.sublayers(include_self=True)}

    def total_for(layer: nn.Layer) -> Total | None:
        shares = active() and id(layer) in layers and layer.training
        return total if shares and not layer._use_global_stats else None

    def shared(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @paddle.jit.not_to_static
        def forward(self: nn.Layer, input: Tensor) -> Tensor:
            if not total_for(self):
                return plain(self, input)
            with paddle.amp.auto_cast(False):
                return _normalize(self, input, total)

        vars(forward).update(stands_for=plain, total_for=total_for)  # for the CPU's kernels
        return forward

    # On the base classes, so that a subclass keeps its own forward and the layers stay untouched.
    with (
        patched(_BatchNormBase, "forward", shared(_BatchNormBase.forward)),
        patched(nn.BatchNorm, "forward", shared(nn.BatchNorm.forward)),
    ):
        yield
