"""`jdet preview`."""

import dataclasses
from pathlib import Path
from typing import Any

import jdet
from jdet.console import printable
from jdet.options import PreviewOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preview(PreviewOptions):
    """Draw a batch of augmented training images with their boxes."""

    data: Path
    """A data.yaml, a dataset folder or tfds:NAME."""
    out: Path
    """A .jpg or .png file."""

    def run(self, **stated: Any) -> None:
        jdet.preview(**stated)
        print(printable(self.out))
