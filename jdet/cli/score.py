"""`jdet score`."""

import dataclasses
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import jdet
from jdet.cli.evaluate import print_scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    """Score detections that were made elsewhere."""

    detections: Positional[Path]
    """A COCO results file, or a folder with a file of YOLO or VisDrone rows for each image."""
    data: Path
    """A data.yaml, a dataset folder or tfds:NAME."""
    split: str = "val"
    """train, val or test."""
    protocol: str = "coco"
    """coco, yolov5 or visdrone."""
    json: bool = False
    """Print JSON."""

    def run(self, **stated: Any) -> None:
        print_scores(jdet.score(**stated), self.split, self.json)
