"""`jdet tfds`."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import jdet
from jdet.console import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tfds:
    """Write a dataset of any format as a TensorFlow Datasets one."""

    data: Positional[Path]
    """A data.yaml or a dataset folder."""
    name: str
    """The new set's name, in lower case with underscores."""
    out: Path | None = None
    """TFDS's data folder. Default: $TFDS_DATA_DIR, or ~/tensorflow_datasets."""

    def run(self, **stated: Any) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # Where TFDS's own progress belongs.
            folder = jdet.tfds(**stated)
        print(printable(folder))
