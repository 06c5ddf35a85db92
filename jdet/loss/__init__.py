"""Target assignment and the detection loss."""

from jdet.loss.assignment import Targets
from jdet.loss.detection import Gains, detection_loss

__all__ = ["Gains", "Targets", "detection_loss"]
