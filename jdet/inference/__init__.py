"""Running trained models: the `Detector`, NMS and evaluation."""

from jdet.inference.detector import Detector
from jdet.inference.evaluation import evaluate_split, note_crowded_images
from jdet.inference.nms import Suppression, suppress

__all__ = ["Detector", "Suppression", "evaluate_split", "note_crowded_images", "suppress"]
