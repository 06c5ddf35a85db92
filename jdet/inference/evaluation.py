"""Running a detector over a labelled split, and scoring it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jdet.console import progress_bar, say
from jdet.data import DecodedSplit, Split
from jdet.inference.detector import Detector, fitting_canvas
from jdet.inference.nms import Suppression
from jdet.metrics import PROTOCOLS, Detections, Scores, Truths, score
from jdet.options import STRIDE

_PIXELS_IN_BATCH = 2_000_000
_MARGIN = STRIDE // 2  # As in YOLOv5's validation.


def evaluate_split(
    detector: Detector, data: DecodedSplit, protocol: str = "coco", precision: str = "auto"
) -> Scores:
    """Score a detector whose classes are numbered as the data's are."""
    suppression = Suppression(0.001, 0.6, PROTOCOLS[protocol].per_image, every_class=True)
    split = data.split
    truths = (
        Truths(split.xyxy[start:stop] * np.tile(size, 2), split.labels[start:stop])
        for start, stop, size in zip(split.starts, split.starts[1:], data.original_wh, strict=False)
    )
    found = _detect_all(detector, data, suppression, precision)
    return score(zip(found, truths, strict=True), detector.names, protocol)


def note_crowded_images(split: Split, protocol: str) -> None:
    """Say so if images hold more objects than the protocol lets a detector find."""
    rules, counts = PROTOCOLS[protocol], np.diff(split.starts)
    crowded = sum(
        counts[image] > rules.per_image
        or np.bincount(split.labels[split.starts[image] :][: counts[image]]).max() > rules.per_class
        for image in np.flatnonzero(counts > rules.per_class)
    )
    if crowded:
        say(
            f"{crowded} images hold more objects than the {protocol} protocol counts detections "
            f"({rules.per_image} an image, {rules.per_class} a class), so recall cannot reach 1."
        )


def _detect_all(
    detector: Detector, data: DecodedSplit, suppression: Suppression, precision: str
) -> Iterator[Detections]:
    # One shape for the whole split, so one compilation.
    height, width = fitting_canvas(data.size_wh.max(0)[::-1], _MARGIN)
    batches = math.ceil(len(data) / max(_PIXELS_IN_BATCH // (height * width), 1))
    size = math.ceil(len(data) / batches)
    waiting: Callable[[], list[Detections]] = list
    with progress_bar() as bar:
        for start in bar.track(range(0, len(data), size), description="Evaluating"):
            images = [data.image(index) for index in range(start, min(start + size, len(data)))]
            started = detector.submit(
                images, (size, height, width), suppression, precision, _MARGIN
            )
            yield from waiting()  # The host scores one batch while the device runs the next.
            waiting = started
    yield from waiting()
