"""YOLO label files: a row for each object, holding a class and then a box or a polygon."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from jdet.data.annotations import ImageBoxes, Repairs
from jdet.data.dataset import Box
from jdet.data.parsing import read_text
from jdet.errors import JdetError

_OVERSHOOT = 0.25  # How far outside 0..1 a value may lie and still be taken for a fraction.


def read_labels(path: Path, names: Sequence[str], repairs: Repairs) -> list[Box]:
    """The file's objects, clipped to the image."""
    boxes = ImageBoxes(repairs)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip(" \t,;"):
            continue
        place = f"{path}:{number}"
        try:
            label, values = _parse(line.strip(), names)
            corners = _corners(values)
        except ValueError as error:
            raise JdetError(f"{place}: {error}") from None
        boxes.add(place, Box(label, *corners))
    return boxes.rows()


def _parse(line: str, names: Sequence[str]) -> tuple[int, list[float]]:
    fields = _fields(line)
    # A class name may hold spaces.
    for length in range(len(fields) - 4, 1, -1) if not _is_number(fields[0]) else ():
        if " ".join(fields[:length]) in names:
            fields = [" ".join(fields[:length]), *fields[length:]]
            break
    if len(fields) != 5 and (len(fields) < 7 or len(fields) % 2 == 0):
        raise ValueError(
            f"expected a class and four numbers, or a polygon, but found {len(fields)} fields"
        )
    for field in fields[1:]:
        if not _is_number(field):
            raise ValueError(f"{field[:40]!r} is not a number")
    return _class_index(fields[0], names), [float(field) for field in fields[1:]]


def _fields(line: str) -> list[str]:
    if "," not in line:
        return line.replace(";", " ").split()
    if "." in line:
        return re.split(r"\s*[,;]\s*|\s+", line.strip(",; \t"))
    fields = line.replace(";", " ").split()
    if len(fields) < 5 or any(field.endswith(",") for field in fields):
        raise ValueError("cannot tell decimal commas from separators: write fractions as in 0.5")
    return [field.replace(",", ".") for field in fields]


def _is_number(field: str) -> bool:
    try:
        return math.isfinite(float(field))
    except ValueError:
        return False


def _class_index(field: str, names: Sequence[str]) -> int:
    if _is_number(field) and float(field).is_integer() and 0 <= float(field) < len(names):
        return int(float(field))
    if not _is_number(field) and field in names:
        return names.index(field)
    raise ValueError(
        f"class {field[:40]!r} is not one of the data's classes, 0 to {len(names) - 1}"
    )


def _corners(values: list[float]) -> tuple[float, float, float, float]:
    if max(values) > 1 + _OVERSHOOT or min(values) < -_OVERSHOOT:
        raise ValueError(
            f"{max(values, key=abs):g} is far outside 0..1: "
            "coordinates must be fractions of the image, not pixels"
        )
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    if width < 0 or height < 0:
        raise ValueError("a box's width and height cannot be negative")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
