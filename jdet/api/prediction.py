"""`jdet.predict`."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jdet.api.quantization import quantize
from jdet.api.training import DataSource
from jdet.console import progress_bar, say
from jdet.data.images import ImageSource, Resized, find_images, load_image
from jdet.errors import JdetError, require, require_free
from jdet.inference import Suppression
from jdet.inference.tiles import detect_in_tiles, require_tile
from jdet.io import ModelSource, load
from jdet.report.drawing import draw_detections
from jdet.runtime import resolve_precision

_RESULTS = "detections.json"
_IMAGES_AHEAD = min(os.cpu_count() or 1, 8)


@dataclasses.dataclass(frozen=True)
class Detection:
    """An object. The box is left, top, right and bottom, in the upright original's pixels."""

    box: tuple[float, float, float, float]
    score: float
    label: str


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One image's detections, surest first. If the image could not be read, `error` says why."""

    image: str
    detections: list[Detection]
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        """As plain data, with `error` only if there is one."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}


def predict(
    model: ModelSource,
    source: ImageSource | Iterable[ImageSource],
    *,
    out: str | os.PathLike[str] | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    confidence: float = 0.25,
    iou: float = 0.45,
    max_detections: int = 1000,
    int8: bool = False,
    data: DataSource | None = None,
    precision: str = "auto",
) -> list[Prediction]:
    """Detect objects in image files, folders of them, PIL images or RGB uint8 arrays.

    Args:
        out: Gets each image with its boxes drawn, and `detections.json`. No file is overwritten.
        image_size: Default: the size that the model was trained at; 640 for a `.pt`.
        tile: Also look at overlapping squares of this many of the original's pixels.
        confidence: The lowest score to report.
        iou: Of two boxes of a class that overlap by more than this, only the surer stays.
        int8: Quantise the model on `data` first. For many calls, pass what `quantize` returns.
    """
    suppression, precision = (
        Suppression(confidence, iou, max_detections),
        resolve_precision(precision),
    )
    require_tile(tile)
    require(int8 == (data is not None), "--int8 and --data go together: the data calibrates int8")
    images = _expand(source)
    pictures = _picture_paths(images, Path(out)) if out is not None else {}
    detector = load(model).with_image_size(image_size)
    if data is not None:
        detector = quantize(detector, data)
    decoding = _decoded_ahead(images.values(), None if tile else detector.image_size)
    predictions = []
    with progress_bar() as bar:
        for name, image in bar.track(images.items(), description="Detecting"):
            try:
                decoded = next(decoding).result()
                if tile is None:
                    found = detector(decoded, suppression, precision)
                else:
                    found = detect_in_tiles(detector, decoded.pixels, tile, suppression, precision)
                if name in pictures:
                    pictures[name].parent.mkdir(parents=True, exist_ok=True)
                    draw_detections(load_image(image).pixels, found, detector.names).save(
                        pictures[name], quality=90
                    )
            except JdetError as error:
                say(f"Skipped: {error}")
                predictions.append(Prediction(name, [], str(error)))
                continue
            rows = zip(*(field.tolist() for field in found), strict=True)
            detections = [
                Detection(tuple(box), score, detector.names[label]) for box, score, label in rows
            ]
            predictions.append(Prediction(name, detections))
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        Path(out, _RESULTS).write_text(
            json.dumps([p.to_json() for p in predictions]), encoding="utf-8"
        )
    return predictions


def _decoded_ahead(images: Iterable[ImageSource], size: int | None) -> Iterator[Future[Resized]]:
    """Threads decode the next few images while the device works on this one."""
    started: collections.deque[Future[Resized]] = collections.deque()
    with ThreadPoolExecutor(_IMAGES_AHEAD) as threads:
        for image in images:
            started.append(threads.submit(load_image, image, size))
            if len(started) > _IMAGES_AHEAD:
                yield started.popleft()
    yield from started


def _expand(source: ImageSource | Iterable[ImageSource]) -> dict[str, ImageSource]:
    """Each image by name: its path, or "image N" for one in memory."""
    is_batch = isinstance(source, np.ndarray) and source.ndim == 4
    is_single = isinstance(source, str | os.PathLike | Image.Image | np.ndarray) and not is_batch
    sources: Any = [source] if is_single else source
    images: dict[str, ImageSource] = {}
    for index, item in enumerate(sources):
        if isinstance(item, str | os.PathLike):
            files = find_images(Path(item))
            require(files, f"no images in {item}")
            images |= {str(file): file for file in files}
        else:
            images[f"image {index}"] = item
    require(images, "no image was given")
    return images


def _picture_paths(images: dict[str, ImageSource], out: Path) -> dict[str, Path]:
    """Where each drawn image goes: subfolders and suffixes are kept, so that names cannot clash."""
    files = {name: Path(os.path.abspath(name)) for name in images}  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in files.values()])
    paths = {name: out / file.relative_to(root) for name, file in files.items()}
    paths = {
        n: p if p.suffix.lower() in (".jpg", ".jpeg") else Path(f"{p}.jpg")
        for n, p in paths.items()
    }
    require(
        len(set(paths.values())) == len(set(files.values())),
        "two images would be drawn to one file",
    )
    require(not out.is_file(), f"{out} is a file, not a folder")
    require_free([out / _RESULTS, *paths.values()])
    return paths
