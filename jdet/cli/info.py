"""`jdet info`."""

import dataclasses
from typing import Any

from tyro.conf import Positional

import jdet
from jdet.cli.program import print_json
from jdet.report.tables import print_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Info:
    """Show a model's parameters, GFLOPs and size."""

    model: Positional[str]
    """A checkpoint folder, a YOLOv5 .pt or a preset."""
    classes: int | None = None
    """The number of classes of a preset. Default: 80."""
    image_size: int = 640
    """The side of the image for which GFLOPs are counted."""
    json: bool = False
    """Print JSON."""

    def run(self, **stated: Any) -> None:
        info = jdet.info(**stated)
        if self.json:
            return print_json(dataclasses.asdict(info))
        print_table(
            f"{self.model}: YOLOv5 {info.version} with {info.activation}",
            ("Classes", "Parameters", f"GFLOPs at {info.image_size} px", "MB as float16"),
            [(info.classes, f"{info.parameters:,}", f"{info.gflops:.2f}", f"{info.megabytes:.2f}")],
        )
