"""Text, numbers and names from annotation files, with errors that say where."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jdet.errors import JdetError, require


def read_text(path: Path) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise JdetError(f"{path} is not UTF-8 text: save it as UTF-8") from None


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
