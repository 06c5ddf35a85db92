"""VisDrone2019-DET as published: a folder for each split, with `images` and `annotations`."""

import functools
from collections.abc import Iterator
from pathlib import Path

from jdet.boxes import Kind
from jdet.data.annotations import read_in_pixels
from jdet.data.dataset import Box, Dataset, Split, split_named_in
from jdet.data.images import find_images
from jdet.data.parsing import number_rows
from jdet.errors import require

NAMES = (
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
_IGNORED_REGION, _OTHERS = 0, 11


def read_visdrone(root: Path) -> Dataset | None:
    """The splits in or under the folder; None if it is not VisDrone. test-dev is the test split."""
    folders = [folder for folder in (root, *sorted(root.glob("*"))) if (folder / "images").is_dir()]
    if not any(map(_has_annotations, folders)):
        return None
    readers = {}
    for folder in folders:
        name = folder.resolve().name
        split = "test-challenge" if "challenge" in name else split_named_in(name) or "train"
        require(split not in readers, f"{root} holds two {split} splits")
        readers[split] = functools.partial(_read_split, folder)
    return Dataset(NAMES, readers)


def _has_annotations(folder: Path) -> bool:
    stems = {file.stem for file in folder.glob("annotations/*.txt")}
    return bool(stems) and any(image.stem in stems for image in find_images(folder / "images"))


def _read_split(folder: Path) -> Split:
    def annotate(image: Path, _: object) -> Iterator[tuple[str, Box]]:
        file = folder / "annotations" / f"{image.stem}.txt"
        for place, row in number_rows(file) if file.exists() else ():
            require(len(row) in (6, 8), f"{place}: expected 8 numbers, but found {len(row)}")
            require(all(value.is_integer() for value in row), f"{place}: expected whole numbers")
            left, top, width, height, counts, category = row[:6]
            require(
                category in range(_OTHERS + 1), f"{place}: {category:g} is not a category, 0 to 11"
            )
            corners = (left, top, left + width, top + height)
            if category == _IGNORED_REGION:
                yield place, Box(0, *corners, Kind.REGION)
            elif category != _OTHERS:
                yield place, Box(int(category) - 1, *corners, Kind.OBJECT if counts else Kind.CROWD)

    return read_in_pixels(find_images(folder / "images"), annotate)
