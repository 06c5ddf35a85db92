"""COCO JSON: the official layout, Roboflow's, or one file beside its images."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from jdet.boxes import Kind
from jdet.console import say
from jdet.data.annotations import read_in_pixels, require_stated_size
from jdet.data.dataset import Box, Dataset, Split, split_named_in
from jdet.data.images import find_images
from jdet.data.parsing import class_name, numbers, read_json
from jdet.errors import JdetError, require

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", ".")


def read_coco(path: Path) -> Dataset | None:
    """The set of a JSON file, or of those in a folder or just under it; None if there is none."""
    root = path if path.is_dir() else path.absolute().parent
    files = [path] if path.is_file() else sorted([*root.glob("*.json"), *root.glob("*/*.json")])
    if root.name == "annotations":
        root = root.parent
    documents: dict[str, tuple[Path, Any]] = {}
    for file in files:
        if file.name.startswith(_OTHER_TASKS):
            continue
        try:
            content = read_json(file)
        except JdetError as error:
            if file == path or split_named_in(file.name) or re.search("annot|coco", file.name):
                raise
            say(f"Skipped: {error}")
            continue
        if isinstance(content, dict) and {"images", "categories"} <= content.keys():
            split = (
                split_named_in(file.name) or split_named_in(file.absolute().parent.name) or "train"
            )
            if split in documents:
                raise JdetError(
                    f"both {documents[split][0]} and {file} are {split} splits: move one"
                )
            documents[split] = (file, content)
    require(
        documents or path.is_dir(), f"{path} is not a COCO file: it needs images and categories"
    )
    if not documents:
        return None
    names = tuple(
        dict.fromkeys(name for pair in documents.values() for name in _categories(*pair).values())
    )
    readers = {
        split: functools.partial(_read_split, *pair, root, names)
        for split, pair in documents.items()
    }
    return Dataset(names, readers)


def _malformed(file: Path, error: Exception) -> JdetError:
    cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
    return JdetError(f"{file} is not valid COCO: {cause}")


def _categories(file: Path, content: Any) -> dict[int, str]:
    """Names by id, less a parent category that no annotation uses."""
    try:
        used = {annotation["category_id"] for annotation in content.get("annotations", ())}
        parents = {category.get("supercategory") for category in content["categories"]}
        return {
            category["id"]: class_name(file, category["name"])
            for category in sorted(content["categories"], key=lambda category: category["id"])
            if category["id"] in used
            or category["name"] not in parents
            or category["name"] == category.get("supercategory")
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise _malformed(file, error) from None


def _image_folder(file: Path, root: Path, example: str) -> Path:
    """The folder that the file's names start from: its own, or else one named like its split."""
    if (file.parent / example).exists():
        return file.parent
    folders = [
        image.parents[len(Path(example).parts) - 1]
        for image in find_images(root)
        if image.parts[-len(Path(example).parts) :] == Path(example).parts
    ]
    named = [
        folder for folder in folders if split_named_in(folder.name) == split_named_in(file.name)
    ]
    require(
        len(named or folders) == 1,
        f"{file}: found {len(folders)} images named {example} under {root}",
    )
    return (named or folders)[0]


def _read_split(file: Path, content: Any, root: Path, names: tuple[str, ...]) -> Split:
    categories = _categories(file, content)
    labels = {category: names.index(name) for category, name in categories.items()}

    def annotate(image: Path, size_wh: tuple[int, int]) -> Iterator[tuple[str, Box]]:
        entry = entries[image]
        place = f"{file}: image {entry['id']}"
        require_stated_size(
            place, numbers(place, (entry.get(key, 0) for key in ("width", "height"))), size_wh
        )
        for annotation in annotations[entry["id"]]:
            place = f"{file}: annotation {annotation.get('id', '')}"
            require(annotation["category_id"] in labels, f"{place} has an unlisted category")
            left, top, width, height = numbers(place, annotation["bbox"])
            area, is_crowd = numbers(
                place, (annotation.get(key) or 0 for key in ("area", "iscrowd"))
            )
            corners, kind = (
                (left, top, left + width, top + height),
                Kind.CROWD if is_crowd else Kind.OBJECT,
            )
            yield place, Box(labels[annotation["category_id"]], *corners, kind, area or None)

    try:
        require(content["images"], f"{file} lists no images")
        relative = [PureWindowsPath(entry["file_name"]).as_posix() for entry in content["images"]]
        folder = _image_folder(file, root, relative[0])
        entries = dict(zip((folder / name for name in relative), content["images"], strict=True))
        require(len(entries) == len(relative), f"{file} lists an image twice")
        annotations: dict[Any, list[Any]] = collections.defaultdict(list)
        for annotation in content.get("annotations", ()):
            annotations[annotation["image_id"]].append(annotation)
        listed = {entry["id"] for entry in entries.values()}
        require(len(listed) == len(entries), f"{file} gives two images the same id")
        strays = annotations.keys() - listed
        require(
            not strays, f"{file} has annotations for {len(strays)} image ids that it does not list"
        )
        split = read_in_pixels(entries, annotate)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _malformed(file, error) from None
    ids = {label: category for category, label in labels.items()}
    return dataclasses.replace(
        split,
        image_ids=tuple(entries[image]["id"] for image in split.images),
        category_ids=tuple(map(ids.get, range(len(names)))),
    )
