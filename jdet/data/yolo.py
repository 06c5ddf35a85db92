"""YOLO datasets: `data.yaml`, the folder layouts, and which label file belongs to which image."""

# Paths are strings here, since `Path` is too slow for a hundred thousand files.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH118, PTH122, PTH208

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jdet.data.annotations import Collector
from jdet.data.dataset import SPLIT_SPELLINGS, Dataset, Split
from jdet.data.images import IMAGE_SUFFIXES, find_files
from jdet.data.parsing import class_names, read_text, read_yaml, text_rows
from jdet.data.problems import FileError, Problem
from jdet.data.yolo_labels import parse_row
from jdet.errors import JdetError, require
from jdet.options import MAX_CLASSES
from jdet.storage import remembered

_UNSET: tuple[object, ...] = (None, "", "null", "~", [])
_NAMES_FILE = "classes.txt"


def descriptions_in(folder: Path) -> list[Path]:
    """The YAML files that describe a dataset, or were meant to: a folder may hold others."""
    return sorted(filter(_is_description, folder.glob("*.[yY]*[mM][lL]")))


def _is_description(file: Path) -> bool:
    try:
        content = read_yaml(file)
    except FileError:
        return not file.name.startswith(".")
    return file.stem == "data" or (isinstance(content, dict) and bool({"names", "nc"} & {*content}))


def read_yolo(path: Path) -> Dataset:
    """Read a `data.yaml`, a folder that holds one, or a folder of images with a `classes.txt`."""
    if not path.is_dir():
        return _from_yaml(path)
    found = descriptions_in(path)
    descriptions = [file for file in found if file.stem == "data"] or found
    require(len(descriptions) < 2, f"{path} holds several YAML files: give the one to use")
    return _from_yaml(descriptions[0]) if descriptions else _from_folder(path)


def _from_yaml(path: Path) -> Dataset:
    content = read_yaml(path)
    require(isinstance(content, dict), f"{path} is not a data.yaml: expected train, val and names")
    require("kpt_shape" not in content, f"{path} describes keypoints; jdet reads boxes")
    root = content.get("path", "")
    require(isinstance(root, str), f"{path}: path must be a folder")
    # A set that was moved often keeps a stale `path`.
    stated = path.parent / _portable(root)
    root = stated if os.path.isdir(stated) else path.parent
    names = _names(content, path)
    readers = {}
    for split, spellings in SPLIT_SPELLINGS.items():
        if keys := [key for key in spellings if content.get(key) not in _UNSET]:
            entries = content[keys[0]] if isinstance(content[keys[0]], list) else [content[keys[0]]]
            require(all(isinstance(e, str) for e in entries), f"{path}: {split} must list paths")
            if "roboflow" in content:  # Its `../` too many must not reach the folder above.
                entries = [_locate(e.removeprefix("../"), root) or e for e in entries]
            readers[split] = functools.partial(_indexed_split, entries, root, names)
    require(readers, f"{path} names no train, val or test images")
    return Dataset(names, readers)


def _from_folder(root: Path) -> Dataset:
    files = [Path(file) for file in find_files(root, (_NAMES_FILE,))]
    listed = {
        file: class_names(file, read_text(file).strip().splitlines())
        for file in files
        if file.name.lower() == _NAMES_FILE
    }
    require(listed, f"{root} holds neither a data.yaml nor a {_NAMES_FILE} to name the classes")
    longest = max(listed, key=lambda file: len(listed[file]))
    names = listed[longest]
    for file, its_names in listed.items():  # LabelImg writes one in each folder.
        require(its_names == names[: len(its_names)], f"{file} numbers classes unlike {longest}")
    folders = (path.relative_to(root).as_posix() for path in (*root.glob("*/*/"), *root.glob("*/")))
    spelt, readers = {folder.lower(): folder for folder in folders}, {}
    for split, spellings in SPLIT_SPELLINGS.items():
        places = [place for name in spellings for place in (f"images/{name}", name)]
        if existing := [spelt[place] for place in places if place in spelt]:
            readers[split] = functools.partial(_indexed_split, existing[:1], root, names)
    return Dataset(
        names, readers or {"train": functools.partial(_indexed_split, ["."], root, names)}
    )


def _names(content: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = content.get("names"), content.get("nc")
    if count is not None:
        is_count = isinstance(count, str) and count.isdecimal() and len(count) < 10
        require(is_count and int(count) <= MAX_CLASSES, f"{path}: nc is not a number of classes")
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
    return class_names(path, names)


def _portable(entry: str) -> str:
    return os.path.expanduser(entry.strip().replace("\\", "/").replace("\0", "?"))


def _locate(entry: str, *folders: Path) -> str | None:
    """The entry's first match under the folders. Roboflow writes a `../` too many."""
    entry = _portable(entry)
    for relative in (entry, entry.removeprefix("../")):
        for folder in folders:
            if os.path.exists(place := os.path.join(folder, relative)):
                return os.path.abspath(place)  # Not resolved: links must stay beside their labels.
    return None


def _images(entry: str, root: Path, problems: list[Problem]) -> Iterator[str]:
    if (found := _locate(entry, root)) is None:
        raise JdetError(f"{root / _portable(entry)} does not exist")
    place = Path(found)
    if not (place.is_file() and place.suffix.lower() == ".txt"):
        yield from find_files(place, IMAGE_SUFFIXES)
        return
    for number, line in text_rows(place):
        if image := _locate(line, place.parent, root):
            yield image
        else:
            problems.append(Problem(f"{line[:200]} does not exist", place, number, is_error=True))


def _label_folders(folder: Path) -> Iterator[Path]:
    """Where labels may be: under `labels` in place of an `images`, last first."""
    parts = folder.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() == "images":
            for labels in ("labels", "Labels"):
                yield Path(*parts[:index], labels, *parts[index + 1 :])


def _label_files(folder: str) -> dict[str, str]:
    """The label files for a folder of images, by stem: the nearest tree's, or else those beside."""

    def within(place: Path) -> dict[str, str]:
        names = (name for name in sorted(os.listdir(place)) if name.lower().endswith(".txt"))
        visible = (name for name in names if name.lower() != _NAMES_FILE and name[0] != ".")
        return {name[:-4]: f"{place}{os.sep}{name}" for name in visible}

    trees = map(within, filter(Path.is_dir, _label_folders(Path(folder))))
    return within(Path(folder)) | next(filter(None, trees), {})


def _indexed_split(entries: Sequence[str], root: Path, names: Sequence[str]) -> Split:
    missing: list[Problem] = []
    images = list(
        dict.fromkeys(file for entry in entries for file in _images(entry, root, missing))
    )
    require(images or missing, f"no images in {root / entries[0]}")
    folders = {image.rpartition(os.sep)[0] + os.sep for image in images}
    labels = {folder: _label_files(folder) for folder in sorted(folders)}
    files = [file for by_stem in labels.values() for file in by_stem.values()]
    read = functools.partial(_read_split, images, labels, names, missing)
    return remembered(read, [*files, *labels], "yolo", images, names, missing)


def _read_split(
    images: list[str],
    labels: dict[str, dict[str, str]],
    names: Sequence[str],
    missing: list[Problem],
) -> Split:
    collector, parse = Collector(), functools.partial(parse_row, names)
    collector.problems += missing
    for image in images:
        folder, _, name = image.rpartition(os.sep)
        file = labels[folder + os.sep].get(os.path.splitext(name)[0])
        collector.add(Path(image), file or image, text_rows(Path(file)) if file else (), parse)
    for folder, files in labels.items():
        others = (name for name in os.listdir(folder) if name.lower().endswith(IMAGE_SUFFIXES))
        for stem in sorted(files.keys() - {os.path.splitext(name)[0] for name in others}):
            collector.problems.append(Problem("Label files without an image, skipped", files[stem]))
    return collector.split()
