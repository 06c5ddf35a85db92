"""`jdet score`."""

import dataclasses
from pathlib import Path

from tyro.conf import Positional

import jdet
from jdet.cli.evaluate import print_scores
from jdet.cli.program import keywords


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    """Score detections that were made elsewhere."""

    detections: Positional[Path]
    """A COCO results file, or a folder with a file of YOLO or VisDrone rows for each image."""
    data: Path
    """A data.yaml or a dataset folder."""
    split: str = "val"
    """train, val or test."""
    protocol: str = "coco"
    """coco, yolov5 or visdrone."""
    json: bool = False
    """Print JSON."""

    def run(self) -> None:
        print_scores(jdet.score(**keywords(self)), self.split, self.json)
