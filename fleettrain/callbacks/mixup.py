"""MixUp and CutMix."""

import math
from typing import Any, Literal

import numpy as np
import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.core.batch.roles import LABEL_KEYS, WEIGHT_KEY, as_dict
from fleettrain.core.gathering import all_gather
from fleettrain.core.loss.arguments import parameters
from fleettrain.core.loss.mixed import Mixed
from fleettrain.core.loss.step_output import describe
from fleettrain.core.state import State
from fleettrain.errors import ConfigError


class MixUp(Callback):
    """Trains on mixes of each row with the one before it, and on the same mix of their losses.

    Any loss works as it is. Each row keeps the larger share, and the metrics go by its own label.

    Args:
        alpha: MixUp draws its shares from Beta(alpha, alpha). 0 leaves only CutMix.
        cutmix_alpha: the same for CutMix, which pastes a rectangle from the other picture. With
            both, each step tosses a coin.
        probability: that a step is mixed at all.
        data_format: the layout of pictures for CutMix, where their shape leaves doubt.
        across_ranks: a rank's first row is mixed with the last of the rank before, so that the
            result is that of one process. Strategies whose workers step alone need False.

    Example:
        Trainer(ResNet50(num_classes=10), callbacks=[MixUp(0.2, cutmix_alpha=1.0)])
    """

    def __init__(
        self,
        alpha: float = 0.2,
        *,
        cutmix_alpha: float = 0.0,
        probability: float = 1.0,
        data_format: Literal["NCHW", "NHWC"] | None = None,
        across_ranks: bool = True,
    ) -> None:
        if not (min(alpha, cutmix_alpha) >= 0 < alpha + cutmix_alpha and 0 <= probability <= 1):
            raise ConfigError(
                "MixUp needs alpha or cutmix_alpha above 0, neither below, and a probability from "
                f"0 to 1, not {alpha}, {cutmix_alpha} and {probability}"
            )
        if data_format not in (None, "NCHW", "NHWC"):
            raise ConfigError(f"data_format must be 'NCHW' or 'NHWC', not {data_format!r}")
        self.alpha, self.cutmix_alpha, self.probability = alpha, cutmix_alpha, probability
        self.data_format, self.across_ranks = data_format, across_ranks

    def on_fit_start(self, state: State) -> None:
        model = state.model
        if hasattr(model, "training_step") or set(LABEL_KEYS) & set(parameters(model)):
            raise ConfigError(
                "MixUp takes the loss against two labels, which it cannot where training_step or "
                "forward computes that. Give the Trainer loss=, or mix in the model"
            )

    def on_batch(self, state: State) -> None:
        rng = np.random.default_rng((state.settings["seed"], state.step, 0x6D6978))
        if rng.random() >= self.probability:
            return
        cuts = self.cutmix_alpha > 0 and (not self.alpha or rng.random() < 0.5)
        alpha = self.cutmix_alpha if cuts else self.alpha
        share = max(drawn := float(rng.beta(alpha, alpha)), 1 - drawn)

        roles, batch = state.batch_roles(), state.batch
        fields = dict(as_dict(batch)) if roles.named else dict(enumerate(batch))
        inputs, labels = ([fields[key] for key in keys] for keys in (roles.inputs, roles.labels))
        self._check(inputs, labels)
        mask = None
        if cuts:
            mask, share = self._rectangle(inputs[0].shape, share, rng)
        for key in roles.inputs:
            fields[key] = _mix(fields[key], self._others(fields[key], state), share, mask)
        weights = self._others(fields[WEIGHT_KEY], state) if roles.weighted else None
        shares = paddle.full(labels[0].shape[:1], share, "float32")
        fields[roles.labels[0]] = Mixed(labels[0], self._others(labels[0], state), weights, shares)
        if hasattr(batch, "_fields"):
            state.batch = type(batch)(*fields.values())
        else:
            state.batch = fields if roles.named else tuple(fields.values())

    def _check(self, inputs: list[Any], labels: list[Any]) -> None:
        mixable = all(
            isinstance(x, paddle.Tensor) and (x.is_floating_point() or x.dtype == paddle.uint8)
            for x in inputs
        )
        if not (mixable and len(labels) == 1 and isinstance(labels[0], paddle.Tensor)):
            raise ConfigError(
                f"MixUp needs inputs of floats or pixels and one label, not {describe(inputs)} and "
                f"{describe(labels) or 'none'}. Ids cannot be mixed: leave MixUp out"
            )
        pictures = all(x.ndim == 4 and x.shape == inputs[0].shape for x in inputs)
        if self.cutmix_alpha and not (pictures and labels[0].ndim < 3):
            raise ConfigError(
                f"CutMix needs pictures with labels for the whole of each, not {describe(inputs)} "
                f"and {describe(labels)}. Leave out cutmix_alpha"
            )

    def _others(self, field: paddle.Tensor, state: State) -> paddle.Tensor:
        """For each row the one before it, and for the first the last of the whole micro-batch."""
        last = field[-1:]
        if self.across_ranks and state.world_size > 1:
            try:
                ends, start = all_gather(last, return_start=True)
            except ConfigError as error:
                raise ConfigError(f"{error} Or pass MixUp(across_ranks=False).") from None
            last = ends[start - 1 : start or None]
        return paddle.concat([last, field[:-1]]) if field.shape[0] > 1 else last

    def _rectangle(self, shape: list[int], share: float, rng: Any) -> tuple[paddle.Tensor, float]:
        """A mask that is 1 where the own picture stays, and the share of that."""
        first, last = shape[1] <= 4, shape[3] <= 4
        if self.data_format is None and first == last:
            raise ConfigError(f"pass data_format= to say which axis of {shape} holds the channels")
        channels_first = first if self.data_format is None else self.data_format == "NCHW"
        mask, sides = np.ones(shape[2:] if channels_first else shape[1:3], np.float32), []
        for size in mask.shape:
            length = int(size * math.sqrt(1 - share))
            start = int(rng.integers(size - length + 1))
            sides.append(slice(start, start + length))
        mask[tuple(sides)] = 0
        return paddle.to_tensor(mask if channels_first else mask[..., None]), float(mask.mean())


def _mix(own: paddle.Tensor, other: paddle.Tensor, share: float, mask: Any) -> paddle.Tensor:
    if own.dtype == paddle.uint8:  # the model may tell pixels by their type
        mixed = _mix(own.astype("float32"), other.astype("float32"), share, mask)
        return mixed.round().astype("uint8")
    kept = share if mask is None else mask.astype(own.dtype)
    return own * kept + other * (1 - kept)
