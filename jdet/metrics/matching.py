"""Which truth each detection of one image answers for, at each IoU threshold.

Both rules take `overlap`, (detections, truths), with the surest detection first and 0 between
different classes. They return (detections, thresholds) truth indices, with -1 for no match.
"""

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def match_best(overlap: np.ndarray, *_rules: np.ndarray) -> np.ndarray:
    """YOLOv5's rule: each detection claims its best truth, which takes its surest claimant."""
    matches, best = np.full((len(overlap), len(IOU_THRESHOLDS)), -1), overlap.argmax(1)
    detection, threshold = np.nonzero(overlap.max(1)[:, None] >= IOU_THRESHOLDS)
    _, first = np.unique(best[detection] * len(IOU_THRESHOLDS) + threshold, return_index=True)
    matches[detection[first], threshold[first]] = best[detection[first]]
    return matches


def match_greedy(overlap: np.ndarray, counted: np.ndarray, reusable: np.ndarray) -> np.ndarray:
    """COCO's rule: in order of score, each detection takes the best truth that is still free.

    A truth that is `counted` comes before any that is not, and a `reusable` one stays free.
    """
    matches = np.full((len(overlap), len(IOU_THRESHOLDS)), -1)
    free = np.ones((len(IOU_THRESHOLDS), overlap.shape[1]), bool)
    for detection in np.flatnonzero(overlap.max(1) >= IOU_THRESHOLDS[0]):
        row = overlap[detection]
        near = np.flatnonzero(row >= IOU_THRESHOLDS[0])[::-1]  # Of equals, the later one wins.
        merit = (row[near] + counted[near]) * (
            free[:, near] & (row[near] >= IOU_THRESHOLDS[:, None])
        )
        found, taken = merit.any(1), near[merit.argmax(1)]
        matches[detection, found] = taken[found]
        free[found, taken[found]] = reusable[taken[found]]
    return matches
