"""Automatic mixed precision."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import paddle

from fleettrain.callbacks.base import Around, Callback, StandIn
from fleettrain.callbacks.hooks import keeps_finite
from fleettrain.callbacks.options import check_positive
from fleettrain.compat.amp import unscale
from fleettrain.compat.cudnn import channels_last
from fleettrain.core.state import State
from fleettrain.cpu import library, rules
from fleettrain.errors import ConfigError, NonFiniteError, check_counts
from fleettrain.utils.log import say

# O2 would cast these too. Losses and long sums overflow in float16, and instance_norm's kernel
# needs its weights in float32.
_FLOAT32_IN_O2 = {
    *("softmax_with_cross_entropy", "sigmoid_cross_entropy_with_logits", "bce_loss"),
    *("reduce_sum", "reduce_mean", "mean", "instance_norm"),
}
# What a CPU can lower, with the names that keep it in float32.
_ON_CPU = {"conv2d": {"conv2d", "depthwise_conv2d"}, "matmul": {"matmul", "matmul_v2", "linear"}}
_SMALLEST_SCALE = 2.0**-14


class AMP(Callback):
    """Runs training's forward pass in `dtype`: the safe operations (O1), or nearly all (O2).

    The model's float32 weights are the master weights at both levels, and are cast as they are
    used. So the model, its optimizer and its checkpoints are the same with AMP and without.
    On a CPU with bfloat16 instructions, "bfloat16" serves convolutions and linear layers, at either
    level. Otherwise a CPU trains in float32, and AMP says so.

    Args:
        level: "O1" or "O2".
        dtype: "float16", whose loss is scaled, or "bfloat16". A step that overflows is skipped.
        white_list: names of further Paddle operations to run in `dtype`.
        black_list: names of further operations to keep in float32.
        init_scale: the first loss scale. An overflow halves it.
        growth_interval: the steps without an overflow after which the scale doubles.
        evaluation: whether evaluation and prediction run in `dtype` too.

    Example:
        Trainer(model, callbacks=[AMP("O2", "bfloat16")])
    """

    def __init__(
        self,
        level: str = "O1",
        dtype: str = "float16",
        *,
        white_list: Iterable[str] = (),
        black_list: Iterable[str] = (),
        init_scale: float = 2.0**15,
        growth_interval: int = 2000,
        evaluation: bool = False,
    ) -> None:
        if level not in ("O1", "O2"):
            raise ConfigError(f"AMP's level must be 'O1' or 'O2', not {level!r}")
        if dtype not in ("float16", "bfloat16"):
            raise ConfigError(f"AMP's dtype must be 'float16' or 'bfloat16', not {dtype!r}")
        check_positive(init_scale=init_scale)
        check_counts(growth_interval=growth_interval)
        self.level, self.dtype, self.evaluation = level, dtype, evaluation
        self.white_list, self.black_list = _names(white_list), _names(black_list)
        if both := self.white_list & self.black_list:
            raise ConfigError(f"{min(both)!r} is on both of AMP's lists. Take it off one")
        self.init_scale, self.growth_interval = init_scale, growth_interval
        self.scale = float(init_scale)
        self.good_steps = 0  # since the scale last changed
        self._told = False

    def on_fit_start(self, state: State) -> None:
        self._scaling = state.device != "cpu" and self.dtype == "float16"
        if state.device == "cpu":
            self._tell(state, self._obstacle(state))

    def _obstacle(self, state: State) -> str | None:
        """What keeps the CPU to float32, if anything does."""
        if not (library.available() and library.has_bfloat16()):
            return "needs a GPU, another accelerator, or a CPU with bfloat16 instructions"
        if self.dtype != "bfloat16":
            return "needs dtype='bfloat16' here"
        if state.compiled:
            return "needs a model without compile=True here"
        return None if rules.usable() else "needs the kernels that FLEETTRAIN_TUNE=0 turns off"

    def _tell(self, state: State, obstacle: str | None) -> None:
        if obstacle and state.is_main and not self._told:
            say(f"AMP {obstacle}; on the CPU, training runs in float32")
            self._told = True

    @contextmanager
    def around_forward(self, state: State) -> Iterator[None]:
        with self._casts(state), self._layout(state):
            yield

    def around_backward(self, state: State) -> Around:
        # For what is recomputed. Paddle's `recompute` restores only its own casts.
        return self._casts(state) if state.device == "cpu" else self._layout(state)

    def _layout(self, state: State) -> Around:
        """Channels last for the built-in image models, where cuDNN's BatchNorm gains by it."""
        model, casts = state.model, state.training or self.evaluation
        fast = casts and self.dtype == "float16" and state.device.startswith("gpu")
        eager = not state.compiled and "forward" not in vars(model)
        if fast and eager and hasattr(model, "channels_last_layers"):
            return channels_last(model.channels_last_layers())
        return nullcontext()

    def _casts(self, state: State) -> Around:
        on_cpu = state.device == "cpu"
        if not (state.training or self.evaluation) or (on_cpu and self._obstacle(state)):
            return nullcontext()
        if on_cpu:
            from fleettrain.cpu.autocast import autocast

            return autocast([name for name, own in _ON_CPU.items() if not own & self.black_list])
        kept = _FLOAT32_IN_O2 - self.white_list if self.level == "O2" else set()
        # Promotion would turn every operation that meets a float32 weight back into float32.
        return paddle.amp.auto_cast(
            True, self.white_list, self.black_list | kept, self.level, self.dtype, use_promote=False
        )

    def on_backward_start(self, state: State) -> None:
        if self._scaling:
            state.backward_loss = state.backward_loss.astype("float32") * self.scale

    @keeps_finite
    def on_gradients(self, state: State) -> None:
        if not self._scaling:
            return
        overflow = not state.gradients_are_finite()
        unscale(state.gradients(), self.scale)
        if not math.isfinite(state.loss):
            return  # no scale can cure the forward pass, so this is left to stop the run
        if overflow:
            if self.scale <= _SMALLEST_SCALE:
                raise NonFiniteError(
                    f"the gradients hold NaN or infinity at step {state.step + 1}, whatever the "
                    "loss scale. Lower the learning rate, or try dtype='bfloat16'."
                )
            state.skip_update()
            self.scale, self.good_steps = self.scale / 2, 0
        else:
            self.good_steps += 1
            if self.good_steps >= self.growth_interval:
                self.scale, self.good_steps = self.scale * 2, 0

    def for_static_graph(self, state: State) -> StandIn:
        if state.device == "cpu":
            self._tell(state, "needs a GPU under Static")
            return StandIn()
        configs = {
            "use_pure_fp16": self.level == "O2",
            "use_pure_bf16": self.dtype == "bfloat16",
            "custom_white_list": sorted(self.white_list),
            "custom_black_list": sorted(self.black_list),
            "init_loss_scaling": self.scale,  # perhaps from a checkpoint
            "incr_every_n_steps": self.growth_interval,
            "decr_every_n_nan_or_inf": 1,
            "incr_ratio": 2.0,
            "decr_ratio": 0.5,
        }
        return StandIn(configs, lambda scale: setattr(self, "scale", scale))

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scale, self.good_steps = state_dict["scale"], state_dict["good_steps"]


def _names(operations: Iterable[str]) -> set[str]:
    return {operations} if isinstance(operations, str) else set(operations)
