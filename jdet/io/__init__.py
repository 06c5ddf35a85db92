"""Models on disk: jdet's checkpoints and PyTorch YOLOv5's."""

import os
from pathlib import Path

from jdet.errors import JdetError
from jdet.inference import Detector
from jdet.io.checkpoint import load_checkpoint, locate, save
from jdet.io.yolov5_import import import_yolov5

__all__ = ["ModelSource", "load", "save"]

ModelSource = str | os.PathLike[str] | Detector


def load(model: ModelSource) -> Detector:
    """Open a checkpoint folder or a YOLOv5 `.pt` file. A `Detector` is returned as it is."""
    if isinstance(model, Detector):
        return model
    path = locate(Path(model))
    if path is None:
        raise JdetError(f"{model} does not exist")
    return load_checkpoint(path) if path.is_dir() else import_yolov5(path)
