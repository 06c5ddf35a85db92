"""`jdet export`."""

import dataclasses
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import jdet
from jdet.console import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    """Write a model as ONNX, with YOLOv5's layout, or for jax.export."""

    model: Positional[Path]
    """A checkpoint folder or a YOLOv5 .pt."""
    out: Path
    """A .onnx or a .jax file."""
    image_size: tuple[int, ...] | None = None
    """A side, or a height and a width. Default: the size that the model was trained at."""
    dynamic: bool = False
    """Take any height and width that are multiples of 32. The batch is always dynamic."""
    int8: bool = False
    """Quantise the ONNX model, calibrated on --data."""
    data: Path | None = None
    """For --int8: a data.yaml, a dataset folder or tfds:NAME."""

    def run(self, **stated: Any) -> None:
        print(printable(jdet.export(**stated)))
