"""Matching detections to truths, and the `coco` and `yolov5` protocols."""

from jdet.metrics.protocols import PROTOCOLS
from jdet.metrics.scoring import ClassScores, Detections, Scores, Truths, score

__all__ = ["PROTOCOLS", "ClassScores", "Detections", "Scores", "Truths", "score"]
