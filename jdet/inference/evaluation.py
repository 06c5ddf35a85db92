"""Running a detector over a labelled split, and scoring it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jdet.console import progress_bar, say
from jdet.data import DecodedSplit, Split, decode_split
from jdet.inference.detector import Detector, fitting_canvas
from jdet.inference.nms import Suppression
from jdet.inference.tiles import detect_in_tiles
from jdet.metrics import PROTOCOLS, Detections, Scores, score
from jdet.options import STRIDE

_PIXELS_IN_BATCH = 2_000_000
_MARGIN = STRIDE // 2  # As in YOLOv5's validation.


def evaluate_split(
    detector: Detector, data: DecodedSplit, protocol: str, precision: str = "auto"
) -> Scores:
    """Score a detector whose classes are numbered as the data's are, as training does."""
    found = _detect_all(detector, data, _for_scoring(protocol), precision)
    truths = map(data.split.truths, range(len(data)), data.original_wh)
    return score(zip(found, truths, strict=True), detector.names, protocol, by_size=False)


def detect_split(
    detector: Detector,
    split: Split,
    protocol: str,
    precision: str = "auto",
    tile: int | None = None,
) -> tuple[Split, np.ndarray, Iterator[Detections]]:
    """The split's readable images, their sizes, and their detections as a protocol wants them."""
    data, suppression = decode_split(split, detector.image_size), _for_scoring(protocol)
    if tile is None:
        return data.split, data.original_wh, _detect_all(detector, data, suppression, precision)

    def in_tiles() -> Iterator[Detections]:
        with progress_bar() as bar:
            for image in bar.track(data.split.images, description="Evaluating"):
                yield detect_in_tiles(detector, image, tile, suppression, precision)

    return data.split, data.original_wh, in_tiles()


def _for_scoring(protocol: str) -> Suppression:
    return Suppression(0.001, 0.6, PROTOCOLS[protocol].per_image, every_class=True)


def note_crowded_images(split: Split, protocol: str) -> None:
    """Say so if images hold more objects than the protocol lets a detector find."""
    split = split.objects()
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
