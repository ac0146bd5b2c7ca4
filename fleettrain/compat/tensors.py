"""Cheap conversions between numpy and Paddle, and access to gradients."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from fleettrain.compat import host_copies
from fleettrain.utils.patching import patched

_CPU = paddle.CPUPlace()
_CHEAP_TO_COPY = 1 << 20  # values that a GPU copies in less time than it takes to launch a kernel
# Paddle 3.3 wraps the constructor in Python that costs more than the constructor itself.
_initialise = getattr(paddle, "original_init", paddle.Tensor.__init__)


def blank() -> paddle.Tensor:
    """A tensor that has no memory yet."""
    tensor = paddle.Tensor.__new__(paddle.Tensor)
    _initialise(tensor)
    return tensor


def wrap(array: np.ndarray) -> paddle.Tensor:
    """A CPU tensor over the memory of `array`. `paddle.to_tensor` takes 20 times as long."""
    tensor = blank()
    tensor.get_tensor().set(np.asarray(array, order="C"), _CPU, True)
    return tensor


def for_executor(value: Any) -> Any:
    """What may be fed to a program: on the CPU, a copy in Paddle's own memory.

    An executor frees its inputs on a thread of its own. For a tensor made by `wrap` that takes the
    GIL, which whoever destroys the executor holds while waiting for the thread: a deadlock.
    """
    real = isinstance(value, paddle.Tensor) and paddle.in_dynamic_mode()
    return value.clone() if real and value.place.is_cpu_place() else value


def to_numpy(tensor: paddle.Tensor) -> np.ndarray:
    """A host copy. bfloat16 becomes float32, where `Tensor.numpy` would give its bits as uint16."""
    if (kept := host_copies.find(tensor)) is not None:
        return kept.copy()
    array = tensor.numpy()
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def view(tensor: paddle.Tensor) -> np.ndarray:
    """`to_numpy` for reading at once: a plain float32 tensor on the CPU is not copied."""
    plain = tensor.dtype == paddle.float32 and tensor.place.is_cpu_place()
    if not (plain and tensor._is_initialized() and tensor.is_contiguous()):
        return to_numpy(tensor)
    layout = {"shape": tuple(tensor.shape), "typestr": "f4", "data": (tensor.data_ptr(), True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=tensor.detach()))


def assign(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Overwrite `tensor` with a copy of `array`, keeping its type and its device."""
    with paddle.no_grad():
        value = wrap(array)
        value = value if value.dtype == tensor.dtype else value.astype(tensor.dtype)
        if tensor.place.is_cpu_place():
            tensor.copy_(value, True)
        else:
            tensor.copy_(value._copy_to(tensor.place, True), True)


def move(layer: paddle.nn.Layer, place: Any) -> None:
    """Put the tensors of `layer` on `place`. `Layer.to` fails on an RNN's empty buffer."""
    for tensor in [*layer.parameters(), *layer.buffers()]:
        if tensor._is_initialized() and str(tensor.place) != str(place):
            tensor._copy_to(place, True)._share_underline_tensor_to(tensor)


def gradient(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """The gradient itself, or None. `Tensor.grad` prints warnings on Paddle 2.6."""
    return parameter._grad_ivar()


def gradients_kept() -> AbstractContextManager[None]:
    """Each new trace of `to_static` sets the gradients' types, which drops what has accumulated."""
    stock = paddle.Tensor._set_grad_type

    def set_type(parameter: paddle.Tensor, kind: Any) -> None:
        if gradient(parameter) is None:
            stock(parameter, kind)

    return patched(paddle.Tensor, "_set_grad_type", set_type)


def all_finite(gradients: Sequence[paddle.Tensor]) -> bool:
    """Whether dense `gradients` are free of NaN and infinity."""
    return math.isfinite(squared_norm([g for g in gradients if not g.is_selected_rows()]))


def squared_norm(tensors: Sequence[paddle.Tensor]) -> float:
    """The sum of the squares of all values in some tensors. It reads from a device once."""
    if tensors and not tensors[0].place.is_cpu_place():
        return queued_squared_norm(tensors).numpy().item()
    return sum([paddle._C_ops.squared_l2_norm(t)._getitem_from_offset().item() for t in tensors])


def queued_squared_norm(tensors: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """`squared_norm` of one tensor or more, in float32, left on their device."""
    ops, single = paddle._C_ops, paddle.float32
    alike: dict[Any, list[paddle.Tensor]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        shape = tuple(tensor.shape)
        small = shape and math.prod(shape) <= _CHEAP_TO_COPY
        tensor = tensor if tensor.dtype == single else tensor.astype(single)
        alike[shape[1:] if small else place].append(tensor)
    joined = (ops.concat(group, 0) if group[1:] else group[0] for group in alike.values())
    return ops.concat([ops.squared_l2_norm(tensor) for tensor in joined], 0).sum()


def divide_all(tensors: Sequence[paddle.Tensor], divisor: paddle.Tensor) -> paddle.Tensor:
    """Divide dense tensors of one type in place, with one kernel for all.

    The result says whether any holds NaN or infinity, in which case the others may be spoilt too.
    """
    return paddle._C_ops.check_finite_and_unscale_(tensors, divisor)[1]


def zero_gradient(parameter: paddle.Tensor) -> None:
    """Give a gradient of zeros to a parameter that has none."""
    parameter._copy_gradient_from(paddle.zeros_like(parameter))


def cross_entropies(logits: paddle.Tensor, label: paddle.Tensor, axis: int) -> paddle.Tensor:
    """The kernel of `F.cross_entropy`, without the masks that it computes and then discards."""
    if not paddle.in_dynamic_mode():
        return paddle.nn.functional.cross_entropy(logits, label, reduction="none", axis=axis)
    ops = paddle._C_ops
    return ops.cross_entropy_with_softmax(logits, label, False, True, True, -100, axis)[1]


def full_precision() -> AbstractContextManager[Any]:
    """Turn `auto_cast` off, if it is on. A count soon outgrows float16."""
    tracer = paddle.base.framework._dygraph_tracer() if paddle.in_dynamic_mode() else None
    if tracer is None or tracer._amp_level == paddle.base.core.AmpLevel.O0:
        return nullcontext()
    return paddle.amp.auto_cast(enable=False)


def mean_all(tensor: paddle.Tensor) -> paddle.Tensor:
    """`paddle.mean` of an eager tensor, without its checks."""
    return paddle._C_ops.mean_all(tensor)
