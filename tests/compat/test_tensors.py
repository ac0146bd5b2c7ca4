import gc
import weakref

import numpy as np
import paddle
import pytest

from fleettrain.compat import host_copies
from fleettrain.compat.tensors import assign, queued_squared_norm, view, wrap

PARTS = {
    "whole": lambda x: x,
    "later rows": lambda x: x[2:],
    "columns": lambda x: x[:, 1:],
    "transposed": lambda x: x.T,
    "one value": lambda x: x.sum(),
    "no rows": lambda x: x[:0],
    "integers": lambda x: x.astype("int64"),
}


@pytest.mark.parametrize("part", PARTS)
def test_a_view_has_the_values_and_keeps_them_alive(part):
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    found = view(PARTS[part](paddle.to_tensor(values)))
    gc.collect()
    for _ in range(9):
        paddle.full([4, 3], -1.0)  # would take over freed memory
    np.testing.assert_array_equal(found, PARTS[part](values), strict=True)


def test_wrap_and_view_share_memory_and_assign_does_not():
    values = np.zeros((2, 3), np.float32)
    tensor, copy = wrap(values), paddle.ones([2, 3])
    assert tensor.stop_gradient and np.shares_memory(view(tensor), values)
    assign(copy, values)
    values += 1
    assert tensor.sum() == 6 and copy.sum() == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__(0, 7),
        lambda x: x.detach().zero_(),
        lambda x: x.copy_(x + 1, True),
        lambda x: x.detach().set_value(x + 1),
        lambda x: x.reshape_([2, 3]),
        lambda x: setattr(x, "data", x + 1),
    ],
)
def test_the_hosts_copy_serves_until_the_tensor_is_written_to(write):
    tensor, array = paddle.arange(6), np.arange(6)
    host_copies.remember(tensor, array)
    assert host_copies.find(tensor) is array
    write(tensor)
    assert host_copies.find(tensor) is None


def test_the_hosts_copy_goes_with_the_tensor():
    tensor, array = paddle.arange(6), np.arange(6)
    host_copies.remember(tensor, array)
    array = weakref.ref(array)
    del tensor
    assert array() is None


def test_a_queued_norm_is_that_of_all_values():
    parts = [paddle.full([2, 3], 2.0), paddle.full([], 1.0, "float64"), paddle.ones([1, 3])]
    assert queued_squared_norm([*parts, paddle.ones([4]), paddle.ones([])]).numpy() == 33
