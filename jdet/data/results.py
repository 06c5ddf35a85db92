"""Files of detections: COCO results, and folders of VisDrone or YOLO rows."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jdet.boxes import Detections, xywh_to_xyxy, xyxy_to_ltwh
from jdet.console import say
from jdet.data.dataset import Split
from jdet.data.parsing import numbers, read_json, split_fields, text_rows
from jdet.errors import JdetError, require, require_free
from jdet.files import write_whole

Row = tuple[float, float, float, float, float, int]  # Corners, score, label.

_VISDRONE_FIELDS, _YOLO_FIELDS = 8, 6


def read_results(path: Path, split: Split, sizes_wh: np.ndarray, classes: int) -> list[Detections]:
    """Each image's detections, in the file's order."""
    require(path.exists(), f"{path} does not exist")
    rows = (
        _text_rows(path, split, sizes_wh, classes)
        if path.is_dir()
        else _coco_rows(path, split, classes)
    )
    tables = (np.array(image, float).reshape(-1, 6) for image in rows)
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(int)) for table in tables]


def write_results(path: Path, split: Split, classes: int, found: Iterable[Detections]) -> None:
    """Write COCO results to a `.json`, or else VisDrone rows to a folder. Nothing is replaced."""
    is_coco = path.suffix.lower() == ".json"
    files = [path] if is_coco else [path / f"{stem}.txt" for stem in _stems(split)]
    require_free(files)
    (image_ids, category_ids), results = _coco_ids(split, classes) if is_coco else ((), ()), []
    # All are found first, so that an interruption leaves no part that would pass for the whole.
    for index, (xyxy, scores, labels) in enumerate(list(found)):
        boxes = xyxy_to_ltwh(xyxy).astype(float).round(4).tolist()
        rows = zip(boxes, scores.astype(float).round(8).tolist(), labels.tolist(), strict=True)
        if is_coco:
            results += [
                {
                    "image_id": image_ids[index],
                    "category_id": category_ids[label],
                    "bbox": box,
                    "score": score,
                }
                for box, score, label in rows
                if category_ids[label] is not None
            ]
        else:
            lines = (
                ",".join(map(str, [*box, score, label + 1, -1, -1])) for box, score, label in rows
            )
            write_whole(files[index], "".join(f"{line}\n" for line in lines))
    if is_coco:
        write_whole(path, json.dumps(results))


def _stems(split: Split) -> list[str]:
    stems = [image.stem for image in split.images]
    require(
        len(set(stems)) == len(stems), "two images share a name, so results cannot tell them apart"
    )
    return stems


def _coco_ids(split: Split, classes: int) -> tuple[Sequence[Any], Sequence[int | None]]:
    """Those of the set's COCO file; otherwise stems (as numbers if they are) and class indices."""
    if split.image_ids:
        return split.image_ids, split.category_ids
    ids = [int(stem) if stem.isdecimal() else stem for stem in _stems(split)]
    require(len(set(ids)) == len(ids), "two images' names are one number, so they share a COCO id")
    return ids, range(classes)


def _coco_rows(path: Path, split: Split, classes: int) -> list[list[Row]]:
    image_ids, category_ids = _coco_ids(split, classes)
    rows: dict[Any, list[Row]] = {image_id: [] for image_id in image_ids}
    labels = {category: label for label, category in enumerate(category_ids)}
    results = read_json(path)
    require(isinstance(results, list), f"{path} is not a COCO results file: expected a list")
    for number, result in enumerate(results, 1):
        place = f"{path}: detection {number}"
        try:
            left, top, width, height, score = numbers([*result["bbox"], result["score"]], place)
            image, category = result["image_id"], result["category_id"]
            require(image in rows, f"{place}: the split has no image {image!r}")
            require(category in labels, f"{place}: the data has no category {category!r}")
        except (KeyError, TypeError, ValueError):
            raise JdetError(f"{place} needs image_id, category_id, score and a bbox of 4") from None
        rows[image].append((left, top, left + width, top + height, score, labels[category]))
    return list(rows.values())


def _text_rows(folder: Path, split: Split, sizes_wh: np.ndarray, classes: int) -> list[list[Row]]:
    files, stems = {file.stem: file for file in folder.glob("*.[tT][xX][tT]")}, _stems(split)
    require(files.keys() & stems, f"no file in {folder} is named after an image of the split")
    if strays := sorted(files.keys() - stems):
        say(f"Files for no image of the split, skipped: {len(strays)} (first: {files[strays[0]]})")
    return [
        [
            _text_row(f"{files[stem]}:{line}", text, size_wh, classes)
            for line, text in text_rows(files[stem])
        ]
        if stem in files
        else []
        for stem, size_wh in zip(stems, sizes_wh, strict=True)
    ]


def _text_row(place: str, text: str, size_wh: np.ndarray, classes: int) -> Row:
    row = numbers(split_fields(text), place)
    if len(row) == _VISDRONE_FIELDS:
        left, top, width, height, score, category = row[:6]
        label, (right, bottom) = category - 1, (left + width, top + height)
    else:
        require(
            len(row) == _YOLO_FIELDS and max(map(abs, row[1:])) <= 2,
            f"{place}: expected VisDrone's 8 numbers, or a YOLO row of fractions with a confidence",
        )
        label, score = row[0], row[5]
        left, top, right, bottom = xywh_to_xyxy(np.array(row[1:5])) * np.tile(size_wh, 2)
    require(label in range(classes), f"{place}: the class is not one of the data's {classes}")
    return left, top, right, bottom, score, int(label)
