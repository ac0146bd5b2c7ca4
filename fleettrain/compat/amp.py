"""Unscaling gradients.

`GradScaler` does this only for an optimizer's own parameters and only on the way to its own `step`,
so it misses the gradients of sparse rows, and cannot let ranks agree on an overflow.
"""

from collections import defaultdict

import paddle

from fleettrain.compat.tensors import divide_all
from fleettrain.errors import ConfigError


def unscale(gradients: list[paddle.Tensor], scale: float) -> None:
    """Divide `gradients` by `scale` in place."""
    groups = defaultdict(list)
    for gradient in gradients:
        if gradient.is_selected_rows():  # the kernel refuses these, and 2.6 crashes on scaling one
            raise ConfigError(
                "float16 AMP cannot unscale the gradient of functional.embedding(sparse=True). "
                "Use the layer nn.Embedding(sparse=True), or dtype='bfloat16'."
            )
        groups[gradient.dtype].append(gradient)
    for dtype, group in groups.items():
        divisor = paddle.full([1], scale, dtype if dtype == paddle.float64 else "float32")
        divide_all(group, divisor)
