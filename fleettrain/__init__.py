"""One PaddlePaddle training script for one process, many ranks or parameter servers."""

import importlib.util
from typing import TYPE_CHECKING

from fleettrain.compat.fleetrun import protect_logs
from fleettrain.distributed.card import claim_card
from fleettrain.utils.imports import after_import
from fleettrain.utils.lazy import lazy_exports
from fleettrain.utils.version import __version__ as __version__

__all__ = [
    "FTRL",
    "Callback",
    "State",
    "Trainer",
    "Validation",
    "all_gather",
    "parse_train_configs",
]

protect_logs()  # at once, as the script may fail before it makes a Trainer

if importlib.util.find_spec("paddle") is None:
    raise ImportError(
        "fleettrain needs PaddlePaddle. Run `pip install paddlepaddle` for the CPU, or install "
        "the `paddlepaddle-gpu` wheel that matches your CUDA version."
    )
after_import("paddle", claim_card)  # before the script builds its model

if TYPE_CHECKING:
    from fleettrain.callbacks.base import Callback
    from fleettrain.compat.optimizers.ftrl import FTRL
    from fleettrain.config.options import parse_train_configs
    from fleettrain.core.gathering import all_gather
    from fleettrain.core.state import State
    from fleettrain.trainer.trainer import Trainer
    from fleettrain.trainer.validation import Validation

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "Callback": "callbacks.base",
        "FTRL": "compat.optimizers.ftrl",
        "State": "core.state",
        "Trainer": "trainer.trainer",
        "Validation": "trainer.validation",
        "all_gather": "core.gathering",
        "parse_train_configs": "config.options",
    },
)
