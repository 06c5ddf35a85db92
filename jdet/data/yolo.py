"""YOLO datasets: `data.yaml`, the folder layouts, and which label file belongs to which image."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from jdet.data.annotations import Repairs
from jdet.data.dataset import SPLIT_SPELLINGS, Dataset, Split
from jdet.data.images import find_images
from jdet.data.parsing import class_name, read_text
from jdet.data.yolo_labels import read_labels
from jdet.errors import JdetError, require

_UNSET: tuple[object, ...] = (None, "", "null", "~", [])
_NAMES_FILE = "classes.txt"
_MAX_CLASSES = 100_000


def read_yolo(path: Path) -> Dataset:
    """Read a `data.yaml`, a folder that holds one, or a folder of images with a `classes.txt`."""
    if path.is_file():
        return _from_yaml(path)
    found = sorted([*path.glob("*.yaml"), *path.glob("*.yml")])
    descriptions = [file for file in found if file.stem == "data"] or found
    require(len(descriptions) < 2, f"{path} holds several YAML files: give the one to use")
    return _from_yaml(descriptions[0]) if descriptions else _from_folder(path)


def _from_yaml(path: Path) -> Dataset:
    try:
        # BaseLoader builds only strings, lists and maps, so `no` and `02146` stay names.
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise JdetError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    require(isinstance(content, dict), f"{path} is not a data.yaml: expected train, val and names")
    require("kpt_shape" not in content, f"{path} describes keypoints; jdet reads boxes")
    root = content.get("path", "")
    require(isinstance(root, str), f"{path}: path must be a folder")
    # A set that was moved often keeps a stale `path`.
    stated = path.parent / _portable(root)
    root = stated if stated.is_dir() else path.parent
    names = _names(content, path)
    readers = {}
    for split, spellings in SPLIT_SPELLINGS.items():
        if keys := [key for key in spellings if content.get(key) not in _UNSET]:
            entries = content[keys[0]] if isinstance(content[keys[0]], list) else [content[keys[0]]]
            require(all(isinstance(e, str) for e in entries), f"{path}: {split} must list paths")
            readers[split] = functools.partial(_read_split, entries, root, names)
    require(readers, f"{path} names no train, val or test images")
    return Dataset(names, readers)


def _from_folder(root: Path) -> Dataset:
    names_file = next(iter(sorted(root.rglob(_NAMES_FILE))), None)
    if names_file is None:
        raise JdetError(f"{root} holds neither a data.yaml nor a {_NAMES_FILE} to name the classes")
    lines = read_text(names_file).strip().splitlines()
    names = _checked(lines, names_file)
    readers = {}
    for split, spellings in SPLIT_SPELLINGS.items():
        places = [place for name in spellings for place in (f"images/{name}", name)]
        if existing := [place for place in places if (root / place).is_dir()]:
            readers[split] = functools.partial(_read_split, existing[:1], root, names)
    return Dataset(names, readers or {"train": functools.partial(_read_split, ["."], root, names)})


def _names(content: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = content.get("names"), content.get("nc")
    if count is not None:
        is_count = isinstance(count, str) and count.isdecimal() and len(count) < 10
        require(is_count and int(count) <= _MAX_CLASSES, f"{path}: nc is not a number of classes")
    if names in _UNSET and count is not None:
        names = [str(index) for index in range(int(count))]
    if isinstance(names, dict):
        keys = [str(index) for index in range(len(names))]
        require(set(names) == set(keys), f"{path}: names must be numbered 0 to {len(names) - 1}")
        names = [names[key] for key in keys]
    if not isinstance(names, list):
        raise JdetError(f"{path}: names must be a list or a map of class names")
    require(
        count is None or int(count) == len(names), f"{path}: nc is {count}, with {len(names)} names"
    )
    return _checked(names, path)


def _checked(names: list[Any], path: Path) -> tuple[str, ...]:
    require(names, f"{path} names no class")
    return tuple(class_name(path, name) for name in names)


def _portable(entry: str) -> str:
    return os.path.expanduser(entry.strip().replace("\\", "/"))  # noqa: PTH111


def _locate(entry: str, *folders: Path) -> Path:
    """The entry's first match under the folders. Roboflow writes a `../` too many."""
    entry = _portable(entry)
    places = [folder / path for path in (entry, entry.removeprefix("../")) for folder in folders]
    for place in places:
        if place.exists():
            return Path(os.path.abspath(place))  # noqa: PTH100  Links must stay beside their labels.
    raise JdetError(f"{places[0]} does not exist")


def _images(entry: str, root: Path) -> list[Path]:
    place = _locate(entry, root)
    if place.is_file() and place.suffix.lower() == ".txt":
        lines = read_text(place).splitlines()
        return [_locate(line, place.parent, root) for line in lines if line.strip()]
    return find_images(place)


def _label_folders(folder: Path) -> Iterator[Path]:
    """Where labels may be: under `labels` in place of an `images`, last first; else right here."""
    parts = folder.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() == "images":
            for labels in ("labels", "Labels"):
                yield Path(*parts[:index], labels, *parts[index + 1 :])
    yield folder


def _label_files(folder: Path) -> dict[str, Path]:
    """The label files for a folder of images, by stem."""
    for candidate in _label_folders(folder):
        files = sorted(candidate.glob("*.[tT][xX][tT]"))
        if labels := {file.stem: file for file in files if file.name != _NAMES_FILE}:
            return labels
    return {}


def _read_split(entries: Sequence[str], root: Path, names: Sequence[str]) -> Split:
    images = list(dict.fromkeys(image for entry in entries for image in _images(entry, root)))
    require(images, f"no images in {root / entries[0]}")
    files = {folder: _label_files(folder) for folder in {image.parent for image in images}}
    repairs, rows = Repairs(), []
    for image in images:
        file = files[image.parent].get(image.stem)
        rows.append(read_labels(file, names, repairs) if file else [])
        if not rows[-1]:
            repairs.note("Images without boxes, used as background", image)
    for folder, labels in sorted(files.items()):
        stems = {file.stem for file in folder.iterdir() if file.suffix.lower() != ".txt"}
        for stem in sorted(labels.keys() - stems):
            repairs.note("Label files without an image, skipped", labels[stem])
    repairs.show()
    return Split.from_rows(images, rows)
