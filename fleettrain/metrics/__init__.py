"""The loss and the metrics over all rows and ranks, and the metrics that take options."""

from fleettrain.metrics.accuracy import Accuracy
from fleettrain.metrics.auc import Auc
from fleettrain.metrics.clicks import Calibration, GroupAuc
from fleettrain.metrics.confusion import F1, ConfusionMatrix, Dice, MeanIoU, Precision, Recall
from fleettrain.metrics.entities import EntityF1
from fleettrain.metrics.function import BatchMean
from fleettrain.metrics.log_loss import LogLoss
from fleettrain.metrics.regression import Mae, Rmse

__all__ = [
    "F1",
    "Accuracy",
    "Auc",
    "BatchMean",
    "Calibration",
    "ConfusionMatrix",
    "Dice",
    "EntityF1",
    "GroupAuc",
    "LogLoss",
    "Mae",
    "MeanIoU",
    "Precision",
    "Recall",
    "Rmse",
]
