"""Unscaling gradients, and looking for NaN in them on a device.

`GradScaler` does this only for an optimizer's own parameters and only on the way to its own `step`,
so it misses the gradients of sparse rows, and cannot let ranks agree on an overflow.
"""

from collections import defaultdict

import paddle

from fleettrain.compat.tensors import divide_all
from fleettrain.errors import ConfigError


def unscale(gradients: list[paddle.Tensor], scale: float) -> None:
    """Divide `gradients` by `scale` in place."""
    # The kernel refuses these, and 2.6 crashes on scaling one.
    if any(gradient.is_selected_rows() for gradient in gradients):
        raise ConfigError(
            "float16 AMP cannot unscale the gradient of functional.embedding(sparse=True). "
            "Use the layer nn.Embedding(sparse=True), or dtype='bfloat16'."
        )
    _divided(gradients, scale)


def overflows(gradients: list[paddle.Tensor]) -> list[paddle.Tensor]:
    """Flags on the device, of which one is not 0 if dense `gradients` hold NaN or infinity.

    That takes one kernel, where a norm takes one for each gradient. If so, drop the gradients.
    """
    dense = [gradient for gradient in gradients if not gradient.is_selected_rows()]
    return [flag.astype("float32") for flag in _divided(dense, 1.0)]


def _divided(gradients: list[paddle.Tensor], scale: float) -> list[paddle.Tensor]:
    groups = defaultdict(list)
    for gradient in gradients:
        groups[gradient.dtype].append(gradient)
    return [
        divide_all(group, paddle.full([1], scale, dtype if dtype == paddle.float64 else "float32"))
        for dtype, group in groups.items()
    ]
