"""A network's architecture as frozen data, and the presets."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jdet.errors import require, require_choice
from jdet.nn import ACTIVATIONS
from jdet.options import MAX_CLASSES

Anchors = tuple[tuple[tuple[float, float], ...], ...]

COCO_ANCHORS: Anchors = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
HIC_ANCHORS: Anchors = (((2.9434, 4.0435), (3.8626, 8.5592), (6.8534, 5.9391)), *COCO_ANCHORS)
BOX_FIELDS = 5
"""The outputs of an anchor that come before its classes: x, y, width, height, objectness."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Everything about a YOLOv5 network but its variables.

    Attributes:
        depth: Scales the number of bottlenecks.
        width: Scales the channels at `init`. A pruned model keeps its parent's value.
        version: "v6.0", or "v5.0" with its Focus stem and earlier pooling.
        levels: Consecutive detection levels; level n has stride 2**n.
        anchors: For each level, (width, height) pairs in pixels.
        cbam: Put a CBAM bottleneck before the backbone's pooling.
        involution: After the backbone: "none", "full" (7×7), or "point" (the HIC authors' 1×1).
        neck: "standard"; "hic", with HIC-YOLOv5's widths for four levels; "hic-authors", which
            also has the skip connections of that paper's released code; or "lean", whose lowest
            level is a dead end, so that the others keep all of a three-level neck's weights.
    """

    depth: float
    width: float
    version: str = "v6.0"
    classes: int = 80
    activation: str = "silu"
    levels: tuple[int, ...] = (3, 4, 5)
    anchors: Anchors = COCO_ANCHORS
    cbam: bool = False
    involution: str = "none"
    neck: str = "standard"

    def __post_init__(self) -> None:
        # Lists from JSON become tuples, so that a config can be compared and hashed.
        anchors = tuple(tuple((float(w), float(h)) for w, h in level) for level in self.anchors)
        object.__setattr__(self, "anchors", anchors)
        object.__setattr__(self, "levels", tuple(self.levels))
        require_choice("version", self.version, ("v5.0", "v6.0"))
        require_choice("activation", self.activation, ACTIVATIONS)
        require_choice("involution", self.involution, ("none", "full", "point"))
        require_choice("neck", self.neck, ("standard", "hic", "hic-authors", "lean"))
        require(
            self.neck == "standard" or len(self.levels) == 4,
            f"the {self.neck} neck has four levels",
        )
        require(self.classes >= 1, f"a model needs at least one class, not {self.classes}")
        require(self.classes <= MAX_CLASSES, f"a model has at most {MAX_CLASSES:,} classes")
        require(0 < self.depth <= 8 and 0 < self.width <= 8, "depth and width must be in (0, 8]")
        levels = self.levels
        require(
            len(levels) > 0
            and levels == tuple(n for n in range(2, 6) if levels[0] <= n <= levels[-1]),
            f"levels must be consecutive numbers from 2 to 5, not {levels}",
        )
        require(len(anchors) == len(levels), "each level needs its own anchors")

    @property
    def strides(self) -> tuple[int, ...]:
        """Pixels to a cell, for each level."""
        return tuple(2**level for level in self.levels)

    def channels(self, level: int) -> int:
        """The initial width of features at stride 2**level."""
        return 8 * math.ceil(32 * 2**level * self.width / 8)

    def repeats(self, unscaled: int) -> int:
        """The number of bottlenecks in a C3 that has `unscaled` of them at depth 1."""
        return max(round(unscaled * self.depth), 1)


PRESETS = {
    "yolov5n": ModelConfig(depth=0.33, width=0.25),
    "yolov5s": ModelConfig(depth=0.33, width=0.5),
    "yolov5m": ModelConfig(depth=0.67, width=0.75),
    "yolov5l": ModelConfig(depth=1.0, width=1.0),
    "yolov5x": ModelConfig(depth=1.33, width=1.25),
    "yolov5s-v5.0": ModelConfig(depth=0.33, width=0.5, version="v5.0"),
}

# HIC-YOLOv5's three additions, and the rows of its ablation that leave some out.
_ADDITIONS: dict[str, dict[str, Any]] = {
    "sodh": {"levels": (2, 3, 4, 5), "anchors": HIC_ANCHORS, "neck": "hic"},
    "cbam": {"cbam": True},
    "involution": {"involution": "full"},
}
ABLATIONS = ("sodh", "cbam", "involution", "sodh+cbam", "sodh+involution")


def _with_additions(base: str, additions: Iterable[str]) -> ModelConfig:
    changes = {key: value for name in additions for key, value in _ADDITIONS[name].items()}
    return dataclasses.replace(PRESETS[base], **changes)


for _base in ("yolov5n", "yolov5s"):
    PRESETS[f"hic-{_base}"] = _with_additions(_base, _ADDITIONS)
    PRESETS |= {f"{_base}+{row}": _with_additions(_base, row.split("+")) for row in ABLATIONS}
    PRESETS[f"lean-{_base}"] = dataclasses.replace(PRESETS[f"{_base}+sodh"], neck="lean")
    PRESETS[f"hic-{_base}-authors"] = dataclasses.replace(
        PRESETS[f"hic-{_base}"], involution="point", neck="hic-authors"
    )


def preset(name: str, classes: int = 80) -> ModelConfig:
    """The named architecture with the given number of classes."""
    require_choice("model", name, PRESETS)
    return dataclasses.replace(PRESETS[name], classes=classes)
