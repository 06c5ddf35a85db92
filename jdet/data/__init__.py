"""Datasets, the decoded cache and augmentation."""

import os
from pathlib import Path

from jdet.data.cache import DecodedSplit, decode_split
from jdet.data.dataset import Dataset, Split
from jdet.data.holdout import with_validation
from jdet.data.yolo import read_yolo
from jdet.errors import require

__all__ = ["Dataset", "DecodedSplit", "Split", "decode_split", "load_dataset"]


def load_dataset(data: str | os.PathLike[str] | Dataset) -> Dataset:
    """Open a `data.yaml` or a dataset folder. Data with no val split gets one from its train."""
    if not isinstance(data, Dataset):
        require(Path(data).exists(), f"{data} does not exist")
        data = read_yolo(Path(data))
    return with_validation(data)
