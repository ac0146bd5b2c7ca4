"""The insides of `nn.Embedding` and of initializers, which have no public way to be read."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import initializer as initializers

from fleettrain.utils.patching import patched


def is_sparse_embedding(layer: nn.Layer) -> bool:
    return isinstance(layer, nn.Embedding) and bool(layer._sparse)


def padding_of(layer: nn.Embedding) -> int | None:
    return None if layer._padding_idx is None else layer._padding_idx % layer._num_embeddings


def special_options(layer: nn.Embedding) -> list[str]:
    """The options, new in Paddle 3, that make a look-up more than a look-up."""
    return [name for name in ("max_norm", "scale_grad_by_freq") if getattr(layer, f"_{name}", None)]


def split_initializer(weight_attr: object) -> tuple[paddle.ParamAttr, object]:
    """`weight_attr`, in any form that layers take, made to give zeros; and its own initializer."""
    attr = copy.copy(paddle.ParamAttr._to_attr(weight_attr))
    own, attr.initializer = attr.initializer, initializers.Constant(0)
    return attr, own


def distribution_of(initializer: object) -> dict[str, float] | None:
    """The fields of a `Distribution` that draws as `initializer` does. None if there is none."""
    if isinstance(initializer, initializers.Constant):
        return {"low": initializer._value, "high": initializer._value}
    if isinstance(initializer, initializers.Uniform):
        return {"low": initializer._low, "high": initializer._high}
    if not isinstance(initializer, (initializers.Normal, initializers.TruncatedNormal)):
        return None
    mean, std = initializer._mean, initializer._std_dev
    if std == 0:
        return {"low": mean, "high": mean}
    if isinstance(initializer, initializers.Normal):
        return {"mean": mean, "std": std}
    # Paddle 2.6 cuts at two deviations, and Paddle 3 at the values `a` and `b`.
    low = getattr(initializer, "_a", mean - 2 * std)
    high = getattr(initializer, "_b", mean + 2 * std)
    return {"mean": mean, "std": std, "low": low, "high": high}


def redirected(
    layer: nn.Embedding, look_up: Callable[[Tensor], Tensor], before_access: Callable[[], None]
) -> AbstractContextManager[None]:
    """Send the layer's look-ups to `look_up`, and report every other way to reach its weight.

    The stand-in class goes below the layer's own, so a subclass keeps its `forward`.
    """
    own_class = type(layer)

    class Redirected(nn.Embedding):
        @property
        def weight(self) -> Tensor:
            before_access()
            return self._parameters["weight"]

        def forward(self, x: Tensor) -> Tensor:
            return look_up(x) if paddle.in_dynamic_mode() else super().forward(x)

        def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
            before_access()  # a parent's state_dict and set_state_dict both come through here
            return super()._state_dict_impl(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            before_access()
            return object.__new__, (own_class,), vars(self)

    bases = (Redirected,) if own_class is nn.Embedding else (own_class, Redirected)
    return patched(layer, "__class__", type(own_class.__name__, bases, {}))
