"""The scoring protocols: what each ignores, and its matching, caps and area under a curve."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jdet.boxes import Kind
from jdet.metrics.matching import match_best, match_greedy

_RECALLS = np.linspace(0, 1, 101)


def _envelope(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[::-1])[::-1]


def _sampled_steps(recall: np.ndarray, precision: np.ndarray) -> float:
    """The mean of the best precision at or past each of 101 recalls."""
    return np.append(_envelope(precision), 0)[np.searchsorted(recall, _RECALLS)].mean()


def _exact_steps(recall: np.ndarray, precision: np.ndarray) -> float:
    """The area under the envelope's steps."""
    return float(np.diff(recall, prepend=0) @ _envelope(precision))


def _interpolated(recall: np.ndarray, precision: np.ndarray) -> float:
    """The area under straight lines from (0, 1), along the envelope, to (1, 0)."""
    curve = np.interp(_RECALLS, np.r_[0, recall, 1], _envelope(np.r_[1, precision, 0]))
    return float(np.trapezoid(curve, _RECALLS))


class Protocol(NamedTuple):
    """The rules that turn detections into average precision."""

    match: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    average_precision: Callable[[np.ndarray, np.ndarray], float]
    per_image: int  # The most detections that count.
    per_class: int  # The same for one class in one image.
    heeded: tuple[Kind, ...] = tuple(Kind)  # Other annotations are as if absent.
    # VisDrone's own: whatever lies in ignored regions goes first, the cap follows the file's order,
    # crowds count as missed objects, and a class weighs as many images as it is in.
    is_toolkit: bool = False


PROTOCOLS = {
    "coco": Protocol(match_greedy, _sampled_steps, per_image=1000, per_class=100),
    "yolov5": Protocol(
        match_best, _interpolated, per_image=300, per_class=300, heeded=(Kind.OBJECT,)
    ),
    "visdrone": Protocol(match_greedy, _exact_steps, per_image=500, per_class=500, is_toolkit=True),
}
