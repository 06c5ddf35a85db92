"""Cleaning the boxes that a reader finds, and counting the repairs."""

import collections
from collections.abc import Callable, Iterable
from pathlib import Path

from jdet.console import say
from jdet.data.dataset import Box, Split
from jdet.data.images import upright_size
from jdet.errors import JdetError, require

_ROUNDING = 1e-3


class Repairs:
    """Counts what was dropped or mended, to show each kind once with its first place."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = collections.defaultdict(list)

    def note(self, kind: str, place: object) -> None:
        """Record one case."""
        self._places[kind].append(str(place))

    def show(self) -> None:
        """Print a line for each kind."""
        for kind, places in self._places.items():
            say(f"{kind}: {len(places)} (first: {places[0]})")


class ImageBoxes:
    """Collects one image's boxes: clips them, and drops duplicates and those of no size."""

    def __init__(self, repairs: Repairs, size_wh: tuple[int, int] = (1, 1)) -> None:
        self._repairs, self._size_wh = repairs, size_wh
        self._boxes: dict[Box, None] = {}

    def add(self, place: str, box: Box) -> None:
        """Add a box whose coordinates and area are in units of `size_wh`."""
        width, height = self._size_wh
        corners = (box.left / width, box.top / height, box.right / width, box.bottom / height)
        left, top, right, bottom = (min(max(value, 0.0), 1.0) for value in corners)
        area = None if box.area is None else box.area / (width * height)
        box = Box(box.label, left, top, right, bottom, box.kind, area)
        if right <= left or bottom <= top:
            self._repairs.note("Boxes of no size, dropped", place)
        elif box in self._boxes:
            self._repairs.note("Duplicate rows, dropped", place)
        else:
            if min(corners) < -_ROUNDING or max(corners) > 1 + _ROUNDING:
                self._repairs.note("Boxes past the image's edge, clipped", place)
            self._boxes[box] = None

    def rows(self) -> list[Box]:
        """The boxes, in the order given."""
        return list(self._boxes)


def read_in_pixels(
    images: Iterable[Path], annotate: Callable[[Path, tuple[int, int]], Iterable[tuple[str, Box]]]
) -> Split:
    """The split of the readable images. `annotate(image, size)` gives places and pixel boxes."""
    repairs, found = Repairs(), {}
    for image in images:
        try:
            size_wh = upright_size(image)
        except JdetError as error:
            say(f"Skipped: {error}")
            continue
        boxes = ImageBoxes(repairs, size_wh)
        for place, box in annotate(image, size_wh):
            boxes.add(place, box)
        found[image] = boxes.rows()
        if not found[image]:
            repairs.note("Images without boxes, used as background", image)
    repairs.show()
    return Split.from_rows(list(found), list(found.values()))


def require_stated_size(place: object, stated_wh: list[float], size_wh: tuple[int, int]) -> None:
    """Refuse boxes that were drawn on an image of another size. A stated size of 0 says nothing."""
    require(
        not all(stated_wh) or tuple(stated_wh) == size_wh,
        f"{place} is for an image of {stated_wh[0]:g}×{stated_wh[1]:g}, "
        f"but the upright image is {size_wh[0]}×{size_wh[1]}: was it resized or rotated?",
    )
