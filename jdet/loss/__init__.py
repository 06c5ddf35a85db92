"""Target assignment, the detection loss, and the curvature that pruning weighs errors by."""

from jdet.loss.assignment import Targets
from jdet.loss.detection import Criteria, Gains, detection_loss
from jdet.loss.distillation import logit_curvature, logit_divergence, unexplained_variance

__all__ = [
    "Criteria",
    "Gains",
    "Targets",
    "detection_loss",
    "logit_curvature",
    "logit_divergence",
    "unexplained_variance",
]
