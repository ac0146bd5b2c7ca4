"""The loss and the metrics over all rows and ranks, and the metrics that take options."""

from fleettrain.metrics.accuracy import Accuracy
from fleettrain.metrics.auc import Auc
from fleettrain.metrics.function import BatchMean

__all__ = ["Accuracy", "Auc", "BatchMean"]
