"""What the CTR models share. Their features are each slot's vector, then the dense columns."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import paddle
from paddle import Tensor, nn

from fleettrain.cpu.fusion import chain
from fleettrain.cpu.linear import PLAIN_GAIN
from fleettrain.errors import ConfigError, DataError, suggest


def joined(vectors: Tensor, dense: Tensor) -> Tensor:
    features = vectors.flatten(1)
    return paddle.concat([features, dense], 1) if dense.shape[1] else features


class FeedForward(nn.Sequential):
    """A `Sequential` whose layers are fused on a CPU."""

    #: What fusing can save on an input, against the usual.
    gain = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return chain(x, self, self.gain)


def mlp(sizes: Sequence[int], dropout: float, outputs: int | None = None) -> nn.Sequential:
    """Layers of these widths with ReLU and dropout, then a plain one that gives `outputs`."""
    if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise ConfigError(f"dropout must be from 0 to below 1, not {dropout!r}")
    layers = []
    for pair in pairwise(sizes):
        # One sublayer either way, so that the weights have the same names with dropout.
        after = nn.Sequential(nn.ReLU(), nn.Dropout(dropout)) if dropout else nn.ReLU()
        layers += [nn.Linear(*pair), after]
    network = FeedForward(*layers, *([nn.Linear(sizes[-1], outputs)] if outputs else []))
    widening = max([*sizes[1:], outputs or 0]) / max(sizes[0], 1)
    network.gain = widening * (1 if dropout else PLAIN_GAIN)
    return network


def click_loss(logit: Tensor, label: Tensor) -> Tensor:
    if isinstance(label, dict):
        raise DataError(f"this model predicts one label, not {list(label)}. For several, use MMoE")
    target = label.astype(logit.dtype).reshape([-1, 1])
    return nn.functional.binary_cross_entropy_with_logits(logit, target)


def check_shapes(model: nn.Layer, dense: Sequence[int], slots: Sequence[int]) -> None:
    """Refuse a batch with these shapes, unless it has the model's `num_dense` and `num_slots`."""
    found = list(dense[1:]), list(slots[1:])
    if found != ([model.num_dense], [model.num_slots]):
        raise DataError(
            f"{type(model).__name__} was built for {model.num_dense} dense features and "
            f"{model.num_slots} slots, but a row has shapes {found[0]} and {found[1]}. "
            "Pass num_dense= and num_slots=, or the slots' names, to match the data."
        )


def name_list(option: str, names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
        raise ConfigError(f"{option} takes a list of the columns' names, not {names!r}")
    return [names] if isinstance(names, str) else list(names)


def place_of(option: str, name: str, names: list[str]) -> int:
    if name not in names:
        raise ConfigError(
            f"{option} names {name!r}, which is no such column. {suggest(name, names)}"
        )
    return names.index(name)


def widened(
    saved: np.ndarray, blocks: Sequence[tuple[int, int]], axes: Iterable[int] = (0,)
) -> np.ndarray:
    """`saved` with zeros at the end of each block, so that new features start with no effect.

    Args:
        blocks: the old and the new length of each run of features along `axes`. An array that was
            laid out otherwise is returned as it is.
    """
    old, new = np.array(blocks).T
    for axis in axes:
        if saved.shape[axis] == old.sum() and (old <= new).all():
            saved = np.insert(saved, np.repeat(old.cumsum(), new - old), 0, axis)
    return saved
