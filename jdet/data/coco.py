"""COCO JSON: the official layout, Roboflow's, or one file beside its images."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jdet.boxes import Kind
from jdet.data.annotations import Collector
from jdet.data.dataset import Box, Dataset, Split, split_named_in
from jdet.data.images import find_images
from jdet.data.parsing import class_name, numbers, read_json
from jdet.data.problems import FileError, Problem
from jdet.errors import JdetError, require
from jdet.storage import remembered, stamp

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", ".")


class _Outline(NamedTuple):
    """A file's class names by id, less an unused parent category, and its images' names."""

    categories: dict[Any, str]
    images: list[str]


class _Document:
    """A JSON file that is parsed only when the cache lacks what is wanted of it."""

    def __init__(self, file: Path) -> None:
        self.file, self.stamp = file, stamp(file)
        self.outline = remembered(self._outline, [file], "coco outline")

    @functools.cached_property
    def content(self) -> Any:
        return read_json(self.file)

    def _outline(self) -> _Outline | None:
        content = self.content
        if not (isinstance(content, dict) and {"images", "categories"} <= content.keys()):
            return None
        with _as_coco(self.file):
            used = {annotation.get("category_id") for annotation in content.get("annotations", ())}
            parents = {category.get("supercategory") for category in content["categories"]}
            categories = {
                category["id"]: class_name(category["name"])
                for category in sorted(content["categories"], key=lambda category: category["id"])
                if category["id"] in used
                or category["name"] not in parents
                or category["name"] == category.get("supercategory")
            }
            ids = [category["id"] for category in content["categories"]]
            require(len(set(ids)) == len(ids), "two categories have one id")
            images = [entry["file_name"].replace("\\", "/") for entry in content["images"]]
        return _Outline(categories, images)


@contextlib.contextmanager
def _as_coco(file: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, JdetError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise FileError(f"is not valid COCO: {cause}", file) from None


def read_coco(path: Path) -> Dataset | None:
    """The set of a JSON file, or of those in a folder or just under it; None if there is none."""
    root, pattern = path if path.is_dir() else path.absolute().parent, "*.[jJ][sS][oO][nN]"
    files = sorted([*root.glob(pattern), *root.glob(f"*/{pattern}")]) if path.is_dir() else [path]
    if root.name == "annotations":
        root = root.parent
    documents: dict[str, _Document] = {}
    outlines: dict[str | None, _Outline] = {}
    problems = []
    for file in files:
        # The official download lists its test images twice; test-dev is the list that is scored.
        is_spare = file != path and file.name.startswith("image_info_unlabeled")
        is_spare |= file.name.startswith("image_info_test20") and any(
            other.name.startswith("image_info_test-dev") for other in files
        )
        if file.name.startswith(_OTHER_TASKS) or is_spare:
            continue
        try:
            document = _Document(file)
        except FileError as error:
            is_of_a_split = split_named_in(
                f"{file.parent.name * (file.parent != root)} {file.name}"
            )
            if file == path or is_of_a_split or re.search("annot|coco", file.name):
                raise
            problems.append(Problem("Other JSON files, skipped", file, error.problem.message))
            continue
        if document.outline:
            split = _split_of(file) or "train"
            if split in documents:
                other = documents[split].file
                raise JdetError(f"both {other} and {file} are {split} splits: move one")
            documents[split], outlines[split] = document, document.outline
    require(
        documents or path.is_dir(), f"{path} is not a COCO file: it needs images and categories"
    )
    if not documents:
        return None
    listed = (name for outline in outlines.values() for name in outline.categories.values())
    names = tuple(dict.fromkeys(listed))
    readers = {
        split: functools.partial(_indexed_split, document, split, outlines, root, names)
        for split, document in documents.items()
    }
    return Dataset(names, readers, tuple(problems))


def _split_of(file: Path) -> str | None:
    return split_named_in(file.name) or split_named_in(file.absolute().parent.name)


def _image_folder(file: Path, split: str, root: Path, names: list[str]) -> Path:
    """The folder that the file's names start from: its own, or else one named like its split."""
    # A few names are tried, since an image may be missing.
    examples = [Path(name) for name in names[:: len(names) // 8 + 1]]

    def holding(folders: Iterable[Path]) -> list[Path]:
        return [f for f in folders if any(os.path.isfile(f / name) for name in examples)]  # noqa: PTH113

    def named(folders: Iterable[Path], name: str | None = split) -> list[Path]:
        return [folder for folder in folders if split_named_in(folder.name) == name]

    below = [] if file.parent == root else file.parent.glob("*/")
    near = itertools.chain(root.glob("*/"), root.glob("images/*/"))
    if not (found := holding([file.parent]) or holding(named(near)) or holding(named(below, None))):
        above = {folder for image in find_images(root) for folder in image.parents}
        found = holding(folder for folder in above if folder.is_relative_to(root))
        # Splits may reuse names, so another split's folder is taken only if it is the only one.
        found = named(found) or named(found, None) or found
    if len(found) != 1:
        raise FileError(f"found {len(found)} images named {examples[0]} under {root}", file)
    return found[0]


def _indexed_split(
    document: _Document,
    split: str,
    outlines: Mapping[str | None, _Outline],
    root: Path,
    names: tuple[str, ...],
) -> Split:
    outline = outlines[split]
    if not outline.images:
        raise FileError("lists no images", document.file)
    folder = _image_folder(document.file, split, root, outline.images)
    owner = split_named_in(folder.name)
    is_borrowed = owner != split and owner in outlines and folder != document.file.parent
    if is_borrowed and (both := set(outlines[owner].images).intersection(outline.images)):
        raise FileError(
            f"the only {min(both)} is in {folder}, and is the {owner} split's: put this file's "
            f"images, or a link to them, in a folder named {split}",
            document.file,
        )
    images = [os.path.join(folder, name) for name in outline.images]  # noqa: PTH118
    indices = {name: index for index, name in enumerate(names)}
    labels = {category: indices[name] for category, name in outline.categories.items()}
    read = functools.partial(_read_split, document, images, labels, len(names))
    return remembered(read, [document.file, *images], "coco", names, document.stamp)


def _read_split(
    document: _Document, images: list[str], labels: Mapping[Any, int], classes: int
) -> Split:
    file, content, collector = document.file, document.content, Collector()
    parse, ids = functools.partial(_parse, labels), []
    with _as_coco(file):
        entries = dict(zip(map(Path, images), content["images"], strict=True))
        require(len(entries) == len(images), "it lists an image twice")
        listed = {entry["id"] for entry in entries.values()}
        require(len(listed) == len(entries), "it gives two images the same id")
        annotations = collections.defaultdict(list)
        for annotation in content.get("annotations", ()):
            place = f"annotation {annotation.get('id', '')}"
            annotations[annotation["image_id"]].append((place, annotation))
        for stray in (rows for image, rows in annotations.items() if image not in listed):
            message = "is for an image that the file does not list"
            collector.problems += [Problem(message, file, place, True) for place, _ in stray]
        for image, size_wh in collector.sizes(list(entries)).items():
            entry = entries[image]
            stated = numbers([entry.get("width") or 0, entry.get("height") or 0])
            if collector.agrees(stated, size_wh, file, entry["file_name"]):
                collector.add(image, file, annotations[entry["id"]], parse, size_wh)
                ids.append(entry["id"])
    del document.content  # It takes many times the memory of the split.
    categories = {label: category for category, label in labels.items()}
    category_ids = tuple(map(categories.get, range(classes)))
    return dataclasses.replace(collector.split(), image_ids=tuple(ids), category_ids=category_ids)


def _parse(labels: Mapping[Any, int], annotation: dict[str, Any]) -> Box:
    category, box = annotation.get("category_id"), annotation.get("bbox")
    if category not in labels:
        raise JdetError("has no 'category_id'" if category is None else "has an unlisted category")
    if not (isinstance(box, list) and len(box) == 4):
        raise JdetError("is not valid COCO: it needs a bbox of four numbers")
    extras = (annotation.get("area") or 0, annotation.get("iscrowd") or 0)
    left, top, width, height, area, is_crowd = numbers([*box, *extras])
    kind = Kind.CROWD if is_crowd else Kind.OBJECT
    return Box(labels[category], left, top, left + width, top + height, kind, area or math.nan)
