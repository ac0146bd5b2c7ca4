"""Copying arrays to a device, and on a GPU without waiting for it."""

import functools
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import blank, wrap

_ENOUGH_BYTES = 1 << 30  # with this much pinned, wait for a copy to end instead of pinning more
_SMALLEST = 1024  # values


class Uploader:
    """Copies that wait, for any kind of device."""

    def __init__(self, place: Any) -> None:
        self._place = place

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array to fill, from which `upload` is quickest."""
        return np.empty(shape, dtype)

    def upload(self, array: np.ndarray) -> paddle.Tensor:
        """`array` on the device. Leave one that came from `empty` as it is afterwards."""
        return wrap(array)._copy_to(self._place, True)


class _Buffer:
    """Pinned memory, which is in use while an array shows it or a copy reads it."""

    def __init__(self, size: int, dtype: np.dtype, place: Any) -> None:
        self.tensor = blank()
        self.tensor.get_tensor().set(np.empty(size, dtype), place)
        self.loan: Callable[[], _Loan | None] = lambda: None
        self.copy: Any = None  # the event that follows the last copy

    def is_copied(self) -> bool:
        return self.copy is None or self.copy.query()


class _Loan:
    """The base of an array over a buffer, and so alive as long as any view of that array."""

    def __init__(self, buffer: _Buffer, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.buffer, buffer.loan = buffer, weakref.ref(self)
        data = buffer.tensor.data_ptr(), False
        self.__array_interface__ = {"shape": shape, "typestr": dtype.str, "data": data}


class QueuedUploader(Uploader):
    """Copies that queue behind the device's work, from pinned buffers that are used again.

    Paddle pools only small pinned blocks. It frees a large one from a callback on the stream, by a
    call that waits for that stream. So these are never freed.
    """

    def __init__(self, place: Any, pinned: Any) -> None:
        super().__init__(place)
        self._pinned = pinned
        self._buffers: dict[tuple[np.dtype, int], list[_Buffer]] = defaultdict(list)
        self.pinned_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        dtype = np.dtype(dtype)
        size = 1 << (max(math.prod(shape), _SMALLEST) - 1).bit_length()
        return np.asarray(_Loan(self._idle(dtype, size), shape, dtype))

    def _idle(self, dtype: np.dtype, size: int) -> _Buffer:
        buffers = self._buffers[dtype, size]
        while returned := [buffer for buffer in buffers if buffer.loan() is None]:
            if idle := next(filter(_Buffer.is_copied, returned), None):
                return idle
            if self.pinned_bytes < _ENOUGH_BYTES:
                break
            time.sleep(1e-4)  # not `Event.synchronize`, so that other threads surely go on
        buffers.append(_Buffer(size, dtype, self._pinned))
        self.pinned_bytes += size * dtype.itemsize
        return buffers[-1]

    def upload(self, array: np.ndarray) -> paddle.Tensor:
        if not array.size:
            return super().upload(array)
        if not isinstance(loan := array.base, _Loan):
            staged = self.empty(array.shape, array.dtype.newbyteorder("="))
            staged[...] = array
            return self.upload(staged)
        buffer, source = loan.buffer, blank()
        source.get_tensor()._share_data_with(buffer.tensor.get_tensor())
        source.get_tensor()._set_dims(list(array.shape))
        tensor = source._copy_to(self._place, False)
        buffer.copy = buffer.copy or paddle.device.Event()
        buffer.copy.record()
        return tensor


@functools.cache
def uploader_for(device: str) -> Uploader:
    """This process's one uploader to `device`, such as "gpu:0"."""
    place = paddle.device._convert_to_place(device)
    if device.startswith("gpu"):
        return QueuedUploader(place, paddle.CUDAPinnedPlace())
    return Uploader(place)
