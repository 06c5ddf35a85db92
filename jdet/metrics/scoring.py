"""Precision, recall and average precision of a set's detections."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from jdet.boxes import pairwise_iou
from jdet.errors import require, require_choice
from jdet.metrics.matching import IOU_THRESHOLDS
from jdet.metrics.protocols import PROTOCOLS, Protocol

_CONFIDENCES = np.linspace(0, 1, 1000)
_SMOOTHING = 101


class Truths(NamedTuple):
    """One image's labelled boxes, in its own pixels."""

    xyxy: np.ndarray
    labels: np.ndarray


class Detections(NamedTuple):
    """One image's detections, in its own pixels."""

    xyxy: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class ClassScores:
    """One class's figures. `ap` is the mean over IoU thresholds from 0.5 to 0.95."""

    name: str
    boxes: int
    precision: float
    recall: float
    ap50: float
    ap: float


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the classes that have boxes, as fractions.

    Precision and recall are taken at IoU 0.5, and at the one `confidence` with the best mean F1.
    """

    protocol: str
    map50: float
    map: float
    precision: float
    recall: float
    confidence: float
    per_class: tuple[ClassScores, ...]

    @property
    def fitness(self) -> float:
        """What training selects on."""
        return 0.1 * self.map50 + 0.9 * self.map


def score(
    images: Iterable[tuple[Detections, Truths]], names: Sequence[str], protocol: str = "coco"
) -> Scores:
    """Score each image's detections against its truths."""
    require_choice("protocol", protocol, PROTOCOLS)
    rules = PROTOCOLS[protocol]
    matched = [(*_match(found, truths, rules), truths.labels) for found, truths in images]
    require(any(len(image[-1]) for image in matched), "there is no labelled box to score against")
    scores, labels, correct, true_labels = map(np.concatenate, zip(*matched, strict=True))
    order = np.lexsort((-scores, labels))
    starts = np.searchsorted(labels[order], np.arange(len(names) + 1))
    classes, counts = np.unique(true_labels, return_counts=True)
    curves = [
        _curves(scores[own], correct[own], int(count), rules)
        for label, count in zip(classes, counts, strict=True)
        for own in [order[starts[label] : starts[label + 1]]]
    ]
    precision, recall, ap = map(np.stack, zip(*curves, strict=True))
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-16)
    peak = uniform_filter1d(f1.mean(0), _SMOOTHING, mode="nearest").argmax()
    table = np.stack([precision[:, peak], recall[:, peak], ap[:, 0], ap.mean(1)], -1)
    per_class = tuple(
        ClassScores(names[label], int(count), *row.tolist())
        for label, count, row in zip(classes, counts, table, strict=True)
    )
    mean_precision, mean_recall, map50, mean_ap = table.mean(0).tolist()
    confidence = float(_CONFIDENCES[peak])
    return Scores(protocol, map50, mean_ap, mean_precision, mean_recall, confidence, per_class)


def _match(found: Detections, truths: Truths, rules: Protocol) -> tuple[np.ndarray, ...]:
    """The scores and labels of the detections that count, and which of them are correct."""
    order = np.argsort(-found.scores, kind="stable")[: rules.per_image]
    by_class = np.argsort(found.labels[order], kind="stable")
    grouped = found.labels[order][by_class]
    rank_in_class = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    order = order[np.sort(by_class[rank_in_class < rules.per_class])]
    xyxy, scores, labels = (field[order] for field in found)
    if not len(truths.labels):
        return scores, labels, np.zeros((len(order), len(IOU_THRESHOLDS)), bool)
    overlap = pairwise_iou(xyxy.astype(float), truths.xyxy.astype(float))
    return scores, labels, rules.match(overlap * (labels[:, None] == truths.labels))


def _curves(
    scores: np.ndarray, correct: np.ndarray, truths: int, rules: Protocol
) -> tuple[np.ndarray, ...]:
    """One class's precision and recall at each confidence, and its AP at each IoU threshold."""
    if not len(scores):
        return np.zeros_like(_CONFIDENCES), np.zeros_like(_CONFIDENCES), np.zeros(correct.shape[1])
    hits = correct.cumsum(0).T
    recall, precision = hits / truths, hits / np.arange(1, len(scores) + 1)
    return (
        np.interp(-_CONFIDENCES, -scores, precision[0], left=1),
        np.interp(-_CONFIDENCES, -scores, recall[0], left=0),
        np.array(list(map(rules.average_precision, recall, precision))),
    )
