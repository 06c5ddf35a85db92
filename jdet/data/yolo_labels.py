"""A row of a YOLO label file: a class, and then a box or a polygon."""

import math
from collections.abc import Sequence

from jdet.data.dataset import Box
from jdet.data.parsing import class_name, numbers, split_fields
from jdet.errors import JdetError

_OVERSHOOT = 0.25  # How far outside 0..1 a value may lie and still be taken for a fraction.
_MOST_WORDS = 16


def parse_row(names: Sequence[str], row: str) -> Box:
    """The object that a row describes."""
    fields = _fields(row)
    if _number(fields[0]) is None:  # A class name may hold spaces.
        for length in range(min(len(fields) - 4, _MOST_WORDS), 1, -1):
            if class_name(" ".join(fields[:length])) in names:
                fields = [" ".join(fields[:length]), *fields[length:]]
                break
    if len(fields) != 5 and (len(fields) < 7 or len(fields) % 2 == 0):
        raise JdetError(
            f"expected a class and four numbers, or a polygon, but found {len(fields)} fields"
        )
    values = numbers(fields[1:])
    return Box(_class_index(fields[0], names), *_corners(values))


def _fields(row: str) -> list[str]:
    if "," in row and "." in row:
        return split_fields(row)
    fields = row.replace(";", " ").split() or [""]
    if "," not in row:
        return fields
    if len(fields) < 5 or any(field.endswith(",") for field in fields):
        raise JdetError("cannot tell decimal commas from separators: write fractions as in 0.5")
    return [field.replace(",", ".") for field in fields]


def _number(field: str) -> float | None:
    try:
        return value if math.isfinite(value := float(field)) else None
    except ValueError:
        return None


def _class_index(field: str, names: Sequence[str]) -> int:
    index = _number(field)
    if index is not None and index.is_integer() and 0 <= index < len(names):
        return int(index)
    if index is None and class_name(field) in names:
        return names.index(class_name(field))
    raise JdetError(f"class {field[:40]!r} is not one of the data's classes, 0 to {len(names) - 1}")


def _corners(values: list[float]) -> tuple[float, float, float, float]:
    if max(values) > 1 + _OVERSHOOT or min(values) < -_OVERSHOOT:
        raise JdetError(
            f"{max(values, key=abs):g} is far outside 0..1: "
            "coordinates must be fractions of the image, not pixels"
        )
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    if width < 0 or height < 0:
        raise JdetError("a box's width and height cannot be negative")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
