"""The scoring protocols. They differ in matching, in their caps, and in the area under a curve."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jdet.metrics.matching import match_best, match_greedy

_RECALLS = np.linspace(0, 1, 101)


def _envelope(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[::-1])[::-1]


def _sampled_steps(recall: np.ndarray, precision: np.ndarray) -> float:
    """The mean of the best precision at or past each of 101 recalls."""
    return np.append(_envelope(precision), 0)[np.searchsorted(recall, _RECALLS)].mean()


def _interpolated(recall: np.ndarray, precision: np.ndarray) -> float:
    """The area under straight lines from (0, 1), along the envelope, to (1, 0)."""
    curve = np.interp(_RECALLS, np.r_[0, recall, 1], _envelope(np.r_[1, precision, 0]))
    return float(np.trapezoid(curve, _RECALLS))


class Protocol(NamedTuple):
    """The rules that turn detections into average precision."""

    match: Callable[[np.ndarray], np.ndarray]
    average_precision: Callable[[np.ndarray, np.ndarray], float]
    per_image: int  # The most detections that count.
    per_class: int  # The same for one class in one image.


PROTOCOLS = {
    "coco": Protocol(match_greedy, _sampled_steps, per_image=1000, per_class=100),
    "yolov5": Protocol(match_best, _interpolated, per_image=300, per_class=300),
}
