"""From a model's output and the label to the loss, and to what it is a mean over."""

from fleettrain.core.loss.loss import Loss
from fleettrain.core.loss.step_output import StepOutput, describe

__all__ = ["Loss", "StepOutput", "describe"]
