"""The base class for callbacks, and the built-in ones."""

from typing import TYPE_CHECKING

from fleettrain.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from fleettrain.callbacks.amp import AMP as AMP
    from fleettrain.callbacks.base import Callback as Callback
    from fleettrain.callbacks.base import StandIn as StandIn
    from fleettrain.callbacks.checkpoint import Checkpoint as Checkpoint
    from fleettrain.callbacks.early_stopping import EarlyStopping as EarlyStopping
    from fleettrain.callbacks.ema import EMA as EMA
    from fleettrain.callbacks.loggers.base import Logger as Logger
    from fleettrain.callbacks.loggers.csv import CSV as CSV
    from fleettrain.callbacks.loggers.mlflow import MLflow as MLflow
    from fleettrain.callbacks.loggers.tensorboard import TensorBoard as TensorBoard
    from fleettrain.callbacks.loggers.visualdl import VisualDL as VisualDL
    from fleettrain.callbacks.mixup import MixUp as MixUp
    from fleettrain.callbacks.plugins import make_callback as make_callback
    from fleettrain.callbacks.profiler import Profiler as Profiler
    from fleettrain.callbacks.progress import ProgressBar as ProgressBar
    from fleettrain.callbacks.recompute import Recompute as Recompute

_MODULES = {
    "AMP": "amp",
    "CSV": "loggers.csv",
    "Callback": "base",
    "Checkpoint": "checkpoint",
    "EMA": "ema",
    "EarlyStopping": "early_stopping",
    "Logger": "loggers.base",
    "MLflow": "loggers.mlflow",
    "MixUp": "mixup",
    "Profiler": "profiler",
    "ProgressBar": "progress",
    "Recompute": "recompute",
    "StandIn": "base",
    "TensorBoard": "loggers.tensorboard",
    "VisualDL": "loggers.visualdl",
    "make_callback": "plugins",
}
__all__ = list(_MODULES)
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
