"""Models on disk: jdet's checkpoints and PyTorch YOLOv5's."""

import os
from pathlib import Path

import flax.linen as nn

from jdet.errors import JdetError
from jdet.inference import Detector
from jdet.io.checkpoint import load_checkpoint, locate, save
from jdet.io.yolov5_import import import_yolov5

__all__ = ["ModelSource", "load", "save"]

ModelSource = str | os.PathLike[str] | Detector


def load(path: ModelSource, model: nn.Module | None = None) -> Detector:
    """Open a checkpoint folder or a YOLOv5 `.pt` file. A `Detector` is returned as it is.

    Args:
        model: The module of a network of your own, since a checkpoint holds no code. Other
            checkpoints ignore it.
    """
    if isinstance(path, Detector):
        return path
    place = locate(Path(path))
    if place is None:
        raise JdetError(f"{path} does not exist")
    return load_checkpoint(place, model) if place.is_dir() else import_yolov5(place)
