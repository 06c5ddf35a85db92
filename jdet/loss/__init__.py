"""Target assignment, the detection loss, and the curvature that pruning weighs errors by."""

from jdet.loss.assignment import Targets
from jdet.loss.curvature import logit_curvature
from jdet.loss.detection import Criteria, Gains, detection_loss

__all__ = ["Criteria", "Gains", "Targets", "detection_loss", "logit_curvature"]
