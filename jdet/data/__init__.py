"""Datasets, the decoded cache and augmentation."""

import os
from pathlib import Path

from jdet.data.cache import DecodedSplit, decode_split
from jdet.data.coco import read_coco
from jdet.data.dataset import Dataset, Split
from jdet.data.holdout import with_validation
from jdet.data.visdrone import read_visdrone
from jdet.data.voc import read_voc
from jdet.data.yolo import read_yolo
from jdet.errors import require

__all__ = ["Dataset", "DecodedSplit", "Split", "decode_split", "load_dataset"]


def load_dataset(data: str | os.PathLike[str] | Dataset) -> Dataset:
    """Open a YOLO, COCO, Pascal VOC or VisDrone set. One with no val split gets one from train."""
    return with_validation(read_dataset(data))


def read_dataset(data: str | os.PathLike[str] | Dataset) -> Dataset:
    """The set with just the splits that it comes with."""
    if isinstance(data, Dataset):
        return data
    path = Path(data)
    require(path.exists(), f"{data} does not exist")
    # A YAML file decides. Otherwise each reader looks for its own files; YOLO is the default.
    if path.is_dir() and not any(path.glob("*.y*ml")):
        return read_visdrone(path) or read_coco(path) or read_voc(path) or read_yolo(path)
    return (read_coco(path) if path.suffix.lower() == ".json" else None) or read_yolo(path)
