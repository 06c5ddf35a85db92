"""`jdet submit`."""

import dataclasses
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import jdet
from jdet.console import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Submit:
    """Write a split's detections as COCO or VisDrone submission files."""

    model: Positional[Path]
    """A checkpoint folder or a YOLOv5 .pt."""
    data: Path
    """A data.yaml, a dataset folder or tfds:NAME."""
    out: Path
    """A .json file for COCO results, or a folder for VisDrone's text files."""
    split: str = "test"
    """It needs no labels. VisDrone's unlabelled one is test-challenge."""
    image_size: int | None = None
    """Default: the size that the model was trained at; 640 for a .pt."""
    tile: int | None = None
    """Also look at overlapping squares of this many of the original's pixels."""
    precision: str = "auto"
    """auto, float32 or bfloat16: the type of feature maps."""

    def run(self, **stated: Any) -> None:
        print(printable(jdet.submit(**stated)))
