"""Patches hold inside their block, and leave nothing behind."""

import copy
import math

import paddle
import pytest
from paddle import nn

from fleettrain.utils.patching import patched, patched_forward


class Child(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("target", "name"), [(math, "pi"), (math, "new"), (Child, "forward"), (nn.ReLU(), "training")]
)
def test_an_attribute_is_put_back_after_an_error(target, name):
    before = dict(vars(target))
    with pytest.raises(KeyError), patched(target, name, 3):
        assert getattr(target, name) == 3
        raise KeyError
    assert dict(vars(target)) == before


def test_a_layer_changes_class_and_registers_nothing():
    layer = nn.Linear(1, 1)
    with patched(layer, "__class__", Child), patched(layer, "extra", nn.ReLU()):
        assert type(layer) is Child and not layer.sublayers()
    assert type(layer) is nn.Linear and not hasattr(layer, "extra")


def test_forward_patches_nest_and_a_copy_runs_on_its_own_weights():
    layer, x = nn.Linear(1, 1, bias_attr=False), paddle.ones([1, 1])
    layer.weight.set_value(x)
    with (
        patched_forward(layer, lambda _, stock, x: stock(x) + 1),
        patched_forward(layer, lambda _, stock, x: stock(x) * 10),
    ):
        twin = copy.deepcopy(layer)
        twin.weight.set_value(x * 2)
        assert (layer(x).item(), twin(x).item()) == (20, 30)
    assert layer(x).item() == 1 and "forward" not in vars(layer)
