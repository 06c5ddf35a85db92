"""`jdet eval`."""

import dataclasses
from pathlib import Path

from tyro.conf import Positional

import jdet
from jdet.cli.program import keywords, print_json
from jdet.report.tables import print_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate:
    """Score a model on labelled images."""

    model: Positional[Path]
    """A checkpoint folder or a YOLOv5 .pt."""
    data: Path
    """A data.yaml or a dataset folder."""
    split: str = "val"
    """train, val or test."""
    image_size: int | None = None
    """Default: the size that the model was trained at; 640 for a .pt."""
    protocol: str = "coco"
    """coco or yolov5."""
    precision: str = "auto"
    """auto, float32 or bfloat16: the type of feature maps."""
    json: bool = False
    """Print JSON."""

    def run(self) -> None:
        scores = jdet.evaluate(**keywords(self))
        if self.json:
            return print_json(dataclasses.asdict(scores))
        boxes = sum(row.boxes for row in scores.per_class)
        total = ("all", boxes, scores.precision, scores.recall, scores.map50, scores.map)
        rows = [total, *map(dataclasses.astuple, scores.per_class)]
        print_table(
            f"{self.split} split, {scores.protocol} protocol; "
            f"precision and recall at confidence {scores.confidence:.3f}",
            ("Class", "Boxes", "Precision", "Recall", "mAP50", "mAP"),
            ([*row[:2], *(f"{value:.3f}" for value in row[2:])] for row in rows),
        )
