"""Target assignment, the detection loss and distillation."""

from jdet.loss.assignment import Targets
from jdet.loss.detection import Gains, detection_loss
from jdet.loss.distillation import distillation_curvature, distillation_loss

__all__ = ["Gains", "Targets", "detection_loss", "distillation_curvature", "distillation_loss"]
