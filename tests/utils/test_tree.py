import numpy as np
import pytest

from fleettrain.utils import tree


def random_tree(rng, depth):
    kind = rng.integers(7 if depth else 4)
    if kind < 3:
        return [None, f"text {rng.random()}", float(rng.normal())][kind]
    if kind == 3:
        return rng.normal(size=rng.integers(0, 4, rng.integers(3))).astype("float32").T
    items = [random_tree(rng, depth - 1) for _ in range(rng.integers(4))]
    keys = rng.permutation(np.array(["a", "a/0", "$array", 7, "json"], object))
    return [items, tuple(items), dict(zip(keys, items, strict=False))][kind - 4]


@pytest.mark.parametrize("seed", range(40))
def test_a_tree_survives_packing(seed):
    value = [random_tree(np.random.default_rng(seed), 4)]
    again = tree.unpack(tree.pack(value))
    np.testing.assert_equal(again, value)
    assert tree.map_leaves(np.shape, again) == tree.map_leaves(np.shape, value)


def test_an_object_is_refused_by_its_path():
    with pytest.raises(TypeError, match="the set at 'tree/a/0'"):
        tree.pack({"a": [set()]})
