"""`jdet.predict` and `jdet.predict_each`."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jdet.api.quantization import quantize, require_calibration
from jdet.console import progress_bar, say
from jdet.data import DataSource
from jdet.data.sources import Sources, decoded_ahead, expand, pictures
from jdet.errors import JdetError, require
from jdet.inference import Suppression
from jdet.inference.tiles import detect_in_tiles, require_tile
from jdet.io import ModelSource, load
from jdet.report.prediction_files import Outputs, Seen
from jdet.report.predictions import Prediction, Predictions, as_detections, draw_again
from jdet.runtime import resolve_precision


def predict(model: ModelSource, source: Sources, **options: Any) -> Predictions:
    """A list of what `predict_each` gives. It takes the same options."""
    with progress_bar() as bar:
        return Predictions(
            bar.track(predict_each(model, source, **options), description="Detecting")
        )


def predict_each(
    model: ModelSource,
    source: Sources,
    *,
    out: str | os.PathLike[str] | None = None,
    save: str | Sequence[str] | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    confidence: float = 0.25,
    iou: float = 0.45,
    max_detections: int = 1000,
    int8: bool = False,
    data: DataSource | None = None,
    precision: str = "auto",
) -> Iterator[Prediction]:
    """Detect objects in one image or frame after another, holding only a few at a time.

    Args:
        source: Files, folders, globs, videos, PIL images or RGB uint8 arrays.
        out: A folder for the results. No file is overwritten.
        save: Any of images, json, yolo, coco and csv. Default: images and json.
        image_size: Default: the size that the model was trained at; 640 for a `.pt`.
        tile: Also look at overlapping squares of this many of the original's pixels.
        confidence: The lowest score to report.
        iou: Of two boxes of a class that overlap by more than this, only the surer stays.
        int8: Quantise the model on `data` first. For many calls, pass what `quantize` returns.
    """
    suppression = Suppression(confidence, iou, max_detections)
    dtype, named = resolve_precision(precision), expand(source)
    require_tile(tile)
    require_calibration(int8, data)
    require(out is not None or not save, "--save needs --out, the folder to save to")
    kinds = [save] if isinstance(save, str) else save or ("images", "json")
    known = [name for name, _ in named] if isinstance(named, list) else []
    outputs = None if out is None else Outputs(Path(out), kinds, known)
    detector = load(model).with_image_size(image_size)
    if data is not None:
        detector = quantize(detector, data)
    names = detector.names

    def each() -> Iterator[Prediction]:
        stream = decoded_ahead(pictures(named), None if tile else detector.image_size)
        with contextlib.ExitStack() as stack:
            writers = stack.enter_context(outputs.writing(names)) if outputs else []
            for picture, decode in stream:
                try:
                    decoded = decode()
                except JdetError as error:
                    say(f"Skipped: {error}")
                    prediction, seen = Prediction(picture.name, [], str(error)), None
                else:
                    if tile is None:
                        found = detector(decoded, suppression, dtype)
                    else:
                        found = detect_in_tiles(detector, decoded.pixels, tile, suppression, dtype)
                    seen, fetch = Seen(picture, decoded.original_wh, found), picture.fetch
                    drawing = functools.partial(draw_again, fetch, found, names) if fetch else None
                    detections = as_detections(found, names)
                    prediction = Prediction(picture.name, detections, None, picture.frame, drawing)
                for write in writers:
                    write(prediction, seen)
                yield prediction

    return each()
