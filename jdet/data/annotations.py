"""What readers of annotation files share: parsing, cleaning boxes, counting repairs."""

import collections
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jdet.console import say
from jdet.data.dataset import Box, Split
from jdet.data.images import upright_size
from jdet.errors import JdetError, require

_ROUNDING = 1e-3


def read_text(path: Path) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise JdetError(f"{path} is not UTF-8 text: save it as UTF-8") from None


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


def class_name(place: object, text: Any) -> str:
    """The name stripped, and with accents composed, so that one name is one class."""
    require(isinstance(text, str | int) and str(text).strip(), f"{place}: a class has no name")
    return unicodedata.normalize("NFC", str(text).strip())


def numbers(place: str, fields: Iterable[Any]) -> list[float]:
    """The fields as finite numbers, or an error that names the place and the field."""
    values = []
    for field in fields:
        try:
            values.append(float(field))
        except (TypeError, ValueError, OverflowError):
            values.append(math.nan)
        require(math.isfinite(values[-1]), f"{place}: {str(field)[:40]!r} is not a number")
    return values


def number_rows(path: Path) -> Iterator[tuple[str, list[float]]]:
    """The place and numbers of each row. Commas, semicolons or spaces separate them."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if fields := line.replace('"', "").strip(" \t,;"):
            place = f"{path}:{number}"
            yield place, numbers(place, re.split(r"\s*[,;]\s*|\s+", fields))


def read_json(path: Path) -> Any:
    """The file's JSON value."""
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise JdetError(f"{path} is not valid JSON: {error}") from None


def require_stated_size(place: object, stated_wh: list[float], size_wh: tuple[int, int]) -> None:
    """Refuse boxes that were drawn on an image of another size. A stated size of 0 says nothing."""
    require(
        not all(stated_wh) or tuple(stated_wh) == size_wh,
        f"{place} is for an image of {stated_wh[0]:g}×{stated_wh[1]:g}, "
        f"but the upright image is {size_wh[0]}×{size_wh[1]}: was it resized or rotated?",
    )
