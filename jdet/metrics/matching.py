"""Which detections of one image count as found objects."""

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def match_best(overlap: np.ndarray) -> np.ndarray:
    """YOLOv5's rule: each detection claims its best truth, which takes its surest claimant.

    Args:
        overlap: (detections, truths) IoU, surest detection first, 0 between different classes.

    Returns:
        (detections, thresholds) booleans.
    """
    correct = np.zeros((len(overlap), len(IOU_THRESHOLDS)), bool)
    detection, threshold = np.nonzero(overlap.max(1)[:, None] >= IOU_THRESHOLDS)
    claim = overlap.argmax(1)[detection] * len(IOU_THRESHOLDS) + threshold
    _, first = np.unique(claim, return_index=True)
    correct[detection[first], threshold[first]] = True
    return correct


def match_greedy(overlap: np.ndarray) -> np.ndarray:
    """COCO's rule: in order of score, each detection takes the best truth that is still free.

    The argument and result are those of `match_best`.
    """
    correct = np.zeros((len(overlap), len(IOU_THRESHOLDS)), bool)
    free = np.ones((len(IOU_THRESHOLDS), overlap.shape[1]), bool)
    overlap = overlap[:, ::-1]  # Of two equal truths, pycocotools takes the later one.
    for detection in np.flatnonzero(overlap.max(1) >= IOU_THRESHOLDS[0]):
        available = overlap[detection] * free
        correct[detection] = found = available.max(1) >= IOU_THRESHOLDS
        free[found, available.argmax(1)[found]] = False
    return correct
