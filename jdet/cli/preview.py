"""`jdet preview`."""

import dataclasses
from pathlib import Path

import jdet
from jdet.cli.program import keywords
from jdet.console import printable
from jdet.options import PreviewOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preview(PreviewOptions):
    """Draw a batch of augmented training images with their boxes."""

    data: Path
    """A data.yaml or a dataset folder."""
    out: Path
    """A .jpg or .png file."""

    def run(self) -> None:
        jdet.preview(**keywords(self))
        print(printable(self.out))
