"""Running a detector over a labelled split, and scoring it."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jdet.boxes import Detections
from jdet.console import progress_bar, say
from jdet.data import DecodedSplit, Split, decode_split
from jdet.inference.detector import Detector, fitting_canvas
from jdet.inference.nms import Suppression
from jdet.inference.tiles import detect_in_tiles
from jdet.metrics import PROTOCOLS, Scores, score
from jdet.options import STRIDE

_PIXELS_IN_BATCH = 2_000_000
_PIXELS_WORTH_A_SHAPE = 20_000_000
_MARGIN = STRIDE // 2  # As in YOLOv5's validation.


def evaluate_split(
    detector: Detector, data: DecodedSplit, protocol: str, precision: str = "auto"
) -> Scores:
    """Score a detector whose classes are numbered as the data's are, as training does."""
    found = _detect_all(detector, data, _for_scoring(protocol), precision)
    return score(
        data.split.paired(found, data.original_wh), detector.names, protocol, by_size=False
    )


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
    found: dict[int, Detections] = {}
    given = 0

    def collect(images: np.ndarray, wait: Callable[[], list[Detections]]) -> Iterator[Detections]:
        """What is now ready, in the split's order."""
        nonlocal given
        found.update(zip(images.tolist(), wait(), strict=True))
        while given in found:
            yield found.pop(given)
            given += 1

    waiting: Iterable[Detections] = ()
    with progress_bar() as bar:
        for images, shape in bar.track(_batches(data.size_wh), description="Evaluating"):
            pixels = [data.image(index) for index in images]
            started = detector.submit(pixels, shape, suppression, precision, _MARGIN)
            yield from waiting  # The host scores one batch while the device runs the next.
            waiting = collect(images, started)
    yield from waiting


def _batches(size_wh: np.ndarray) -> list[tuple[np.ndarray, tuple[int, int, int]]]:
    """Images and the shape of their batch. Each shape is compiled, so it has to save enough."""
    canvases = np.array([fitting_canvas(size[::-1], _MARGIN) for size in size_wh])
    shapes, given = np.unique(canvases, axis=0), np.tile(canvases.max(0), (len(canvases), 1))
    fits = (canvases[None] <= shapes[:, None]).all(2)
    while True:
        savings = np.maximum(given.prod(1) - shapes.prod(1)[:, None], 0) * fits
        best = savings.sum(1).argmax()
        if savings[best].sum() < _PIXELS_WORTH_A_SHAPE:
            break
        given[savings[best] > 0] = shapes[best]

    batches = []
    for height, width in np.unique(given, axis=0).tolist():
        images = np.flatnonzero((given == (height, width)).all(1))
        count = math.ceil(len(images) / max(_PIXELS_IN_BATCH // (height * width), 1))
        parts = np.array_split(images, count)
        batches += [(part, (len(parts[0]), height, width)) for part in parts]
    return sorted(batches, key=lambda batch: batch[0][0])
