"""Pascal VOC: an XML file for each image, in the official layout or beside the images."""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jdet.boxes import Kind
from jdet.data.annotations import Collector
from jdet.data.dataset import SPLIT_SPELLINGS, Box, Dataset, Split, split_named_in
from jdet.data.images import IMAGE_SUFFIXES, find_files
from jdet.data.parsing import LINE, class_name, numbers, read_xml, text_rows
from jdet.data.problems import FileError, Problem, announce
from jdet.errors import JdetError, require
from jdet.storage import remembered

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    corners: list[str]
    is_difficult: bool


class _Document(NamedTuple):
    file: Path
    size_wh: list[float]
    objects: list[tuple[int, _Object]]  # With their lines.


Annotated = dict[Path, _Document]


def read_voc(root: Path) -> Dataset | None:
    """The set under the folder; None if it has no VOC file. Classes are in alphabetical order."""
    files = find_files(root, (".xml", ".txt", *IMAGE_SUFFIXES))
    if not any(file.lower().endswith(".xml") for file in files):
        return None
    read = remembered(lambda: _read_all(root, list(map(Path, files))), files, "voc", str(root))
    if read is None:
        return None
    names, splits, problems = read
    readers = {name: functools.partial(splits.__getitem__, name) for name in splits}
    return Dataset(names, readers, problems)


def _read_all(
    root: Path, files: list[Path]
) -> tuple[tuple[str, ...], dict[str, Split], tuple[Problem, ...]] | None:
    documents, problems = [], []
    for file in files:
        try:
            if file.suffix.lower() == ".xml" and (document := _read_document(file)):
                documents.append(document)
        except FileError as error:
            problems.append(error.problem)
    if not documents:
        announce(problems)
        return None
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    texts = {file.stem for file in files if file.suffix.lower() == ".txt"}
    if "classes" in texts and sum(image.stem in texts for image in images) > len(documents):
        # LabelImg starts in VOC mode, so its YOLO sets often hold a few such files.
        announce([Problem("VOC files among YOLO labels, skipped", d.file) for d in documents])
        return None
    annotated = _pair(documents, images, problems)
    found = {item.name for document in annotated.values() for _, item in document.objects}
    names = tuple(sorted({class_name(name) for name in found if name.strip()}))
    lists = [file for file in files if Path(str(file).lower()).match("imagesets/main/*.txt")]
    parts = _listed_splits(lists, annotated, problems) or _splits_by_folder(root, annotated)
    require(parts, f"no annotation file under {root} has an image of the same name")
    splits = {name: _read_split(part, annotated, names) for name, part in parts.items()}
    return names, splits, tuple(problems)


def _read_document(file: Path) -> _Document | None:
    if (tree := read_xml(file)).tag != "annotation":
        return None
    try:
        size_wh = numbers(tree.findtext(f"size/{side}") or 0 for side in ("width", "height"))
    except JdetError as error:
        raise FileError(f"size: {error}", file) from None
    objects = [
        (
            int(item.attrib[LINE]),
            _Object(
                item.findtext("name", ""),
                [item.findtext(f"bndbox/{key}", f"no {key}") for key in _CORNERS],
                item.findtext("difficult", "").strip().lower() in ("1", "true"),
            ),
        )
        for item in tree.findall("object")
    ]
    return _Document(file, size_wh, objects)


def _pair(documents: list[_Document], images: list[Path], problems: list[Problem]) -> Annotated:
    """Pair by stem, since `<filename>` is often wrong. Of namesakes, the nearest image wins."""
    by_stem = collections.defaultdict(list)
    for image in images:
        if not image.parent.name.startswith("Segmentation"):
            by_stem[image.stem].append(image)
    annotated: Annotated = {}
    for document in documents:
        file = document.file
        ranked = sorted(
            (len(set(file.parts[:-1]) ^ set(image.parts[:-1])), image)
            for image in by_stem[file.stem]
        )
        if not ranked:
            problems.append(Problem("Annotation files without an image, skipped", file))
        elif ranked[0][1] in annotated or (len(ranked) > 1 and ranked[0][0] == ranked[1][0]):
            problems.append(Problem("cannot tell which image it is for", file, is_error=True))
        else:
            annotated[ranked[0][1]] = document
    faulty = {Path(problem.file).stem for problem in problems if problem.is_error}
    problems += [
        Problem("Images without an annotation file, skipped", image)
        for stem, namesakes in by_stem.items()
        for image in namesakes
        if image not in annotated and stem not in faulty
    ]
    return annotated


def _listed_splits(
    lists: list[Path], annotated: Annotated, problems: list[Problem]
) -> dict[str, list[Path]]:
    def listed(*names: str) -> list[Path]:
        chosen = set()
        for file in (file for file in lists if file.stem.lower() in names):
            home = file.parents[2]  # Each sub-set of a devkit has its own lists.
            own = [image for image in annotated if image.is_relative_to(home)] or annotated
            known = collections.defaultdict(list)
            for image in own:
                for name in {image.stem, image.name}:
                    known[name].append(image)
            for number, line in text_rows(file):
                chosen.update(images := known[line.replace("\\", "/").rpartition("/")[2]])
                if not images:
                    problems.append(Problem("Listed images not found, skipped", file, number))
        return [image for image in annotated if image in chosen]

    splits = {split: listed(*spellings) for split, spellings in SPLIT_SPELLINGS.items()}
    if not splits["train"]:
        validated = set(splits["val"])
        splits["train"] = [image for image in listed("trainval") if image not in validated]
    if used := {image for images in splits.values() for image in images}:
        problems += [Problem("Images in no list, skipped", i) for i in annotated if i not in used]
    return {split: images for split, images in splits.items() if images}


def _splits_by_folder(root: Path, annotated: Annotated) -> dict[str, list[Path]]:
    splits = collections.defaultdict(list)

    @functools.cache
    def named(folder: Path) -> str | None:
        """By the innermost name, since an outer one may be `train_test_split`."""
        return next(filter(None, map(split_named_in, folder.relative_to(root).parts[::-1])), None)

    for image, document in annotated.items():
        splits[named(image.parent) or named(document.file.parent) or "train"].append(image)
    return splits


def _read_split(images: Sequence[Path], annotated: Annotated, names: tuple[str, ...]) -> Split:
    collector, labels = Collector(), {name: index for index, name in enumerate(names)}

    def parse(item: _Object) -> Box:
        x1, y1, x2, y2 = numbers(item.corners)
        corners = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        kind = Kind.DIFFICULT if item.is_difficult else Kind.OBJECT
        return Box(labels[class_name(item.name)], *corners, kind)

    for image, size_wh in collector.sizes(images).items():
        file, stated_wh, objects = annotated[image]
        if collector.agrees(stated_wh, size_wh, file, "its size"):
            collector.add(image, file, objects, parse, size_wh)
    return collector.split()
