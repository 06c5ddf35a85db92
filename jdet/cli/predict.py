"""`jdet predict`."""

import collections
import dataclasses
from pathlib import Path

from tyro.conf import Positional

import jdet
from jdet.cli.program import keywords, print_json
from jdet.console import printable
from jdet.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict:
    """Detect objects in images."""

    model: Positional[Path]
    """A checkpoint folder or a YOLOv5 .pt."""
    source: Positional[list[Path]]
    """Image files, or folders of them."""
    out: Path | None = None
    """Gets each image with its boxes drawn, and detections.json."""
    image_size: int | None = None
    """Default: the size that the model was trained at; 640 for a .pt."""
    tile: int | None = None
    """Also look at overlapping squares of this many of the original's pixels."""
    confidence: float = 0.25
    """The lowest score to report."""
    iou: float = 0.45
    """Of two boxes of a class that overlap by more than this, only the surer stays."""
    max_detections: int = 1000
    """The most objects to report in an image."""
    int8: bool = False
    """Run in int8, calibrated on --data."""
    data: Path | None = None
    """For --int8: a data.yaml or a dataset folder."""
    precision: str = "auto"
    """auto, float32 or bfloat16: the type of feature maps."""
    json: bool = False
    """Print JSON."""

    def run(self) -> None:
        predictions = jdet.predict(**keywords(self))
        readable = [prediction for prediction in predictions if not prediction.error]
        if self.json:
            print_json([prediction.to_json() for prediction in predictions])
        else:
            for prediction in readable:
                counts = collections.Counter(found.label for found in prediction.detections)
                summary = ", ".join(f"{count} {label}" for label, count in counts.items())
                print(printable(f"{prediction.image}: {summary or 'nothing found'}"))
        skipped = len(predictions) - len(readable)
        require(not skipped, f"{skipped} of {len(predictions)} images could not be read")
