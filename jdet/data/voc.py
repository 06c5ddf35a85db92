"""Pascal VOC: an XML file for each image, in the official layout or beside the images."""

import collections
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from jdet.boxes import Kind
from jdet.console import say
from jdet.data.annotations import read_in_pixels, require_stated_size
from jdet.data.dataset import SPLIT_SPELLINGS, Box, Dataset, Split, split_named_in
from jdet.data.images import find_images
from jdet.data.parsing import class_name, numbers, read_text
from jdet.errors import JdetError, require

Annotated = dict[Path, tuple[Path, ElementTree.Element]]


def read_voc(root: Path) -> Dataset | None:
    """The set under the folder; None if it has no VOC file. Classes are in alphabetical order."""
    files = [file for file in sorted(root.rglob("*.[xX][mM][lL]")) if not file.name.startswith(".")]
    documents = {file: tree for file in files if (tree := _parse(file)).tag == "annotation"}
    if not documents:
        return None
    annotated = _pair(documents, find_images(root))
    names = tuple(
        sorted(
            {
                _name(file, item)
                for file, tree in annotated.values()
                for item in tree.findall("object")
            }
        )
    )
    splits = _listed_splits(root, annotated) or _splits_by_folder(root, annotated)
    readers = {
        name: functools.partial(_read_split, images, annotated, names)
        for name, images in splits.items()
    }
    return Dataset(names, readers)


def _parse(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise JdetError(f"{file} is not valid XML: {error}") from None


def _name(file: Path, item: ElementTree.Element) -> str:
    return class_name(file, item.findtext("name"))


def _pair(documents: dict[Path, ElementTree.Element], images: Sequence[Path]) -> Annotated:
    """Pair by stem, since `<filename>` is often wrong. Of namesakes, the nearest image wins."""
    by_stem = collections.defaultdict(list)
    for image in images:
        if not image.parent.name.startswith("Segmentation"):
            by_stem[image.stem].append(image)
    annotated, orphans = {}, []
    for file, tree in documents.items():
        ranked = sorted(
            (len(set(file.parts[:-1]) ^ set(image.parts[:-1])), image)
            for image in by_stem[file.stem]
        )
        if not ranked:
            orphans.append(file)
            continue
        is_clear = len(ranked) == 1 or ranked[0][0] < ranked[1][0]
        require(
            is_clear and ranked[0][1] not in annotated, f"cannot tell which image {file} is for"
        )
        annotated[ranked[0][1]] = (file, tree)
    if orphans:
        say(f"Annotation files without an image, skipped: {len(orphans)} (first: {orphans[0]})")
    if bare := sorted({image for group in by_stem.values() for image in group} - annotated.keys()):
        say(f"Images without an annotation file, skipped: {len(bare)} (first: {bare[0]})")
    return annotated


def _listed_splits(root: Path, annotated: Annotated) -> dict[str, list[Path]]:
    def listed(*names: str) -> list[Path]:
        lists = [file for name in names for file in root.rglob(f"ImageSets/Main/{name}.txt")]
        stems = {line.strip() for file in lists for line in read_text(file).splitlines()}
        return [image for image in annotated if {image.stem, image.name} & stems]

    splits = {split: listed(*spellings) for split, spellings in SPLIT_SPELLINGS.items()}
    if not splits["train"]:
        validated = set(splits["val"])
        splits["train"] = [image for image in listed("trainval") if image not in validated]
    return {split: images for split, images in splits.items() if images}


def _splits_by_folder(root: Path, annotated: Annotated) -> dict[str, list[Path]]:
    splits = collections.defaultdict(list)
    for image in annotated:
        splits[split_named_in(str(image.parent.relative_to(root))) or "train"].append(image)
    return splits


def _read_split(images: Sequence[Path], annotated: Annotated, names: tuple[str, ...]) -> Split:
    def annotate(image: Path, size_wh: tuple[int, int]) -> Iterator[tuple[str, Box]]:
        file, tree = annotated[image]
        stated = numbers(
            str(file), (tree.findtext(f"size/{side}") or 0 for side in ("width", "height"))
        )
        require_stated_size(file, stated, size_wh)
        for number, item in enumerate(tree.findall("object"), 1):
            place = f"{file}: object {number}"
            fields = (
                item.findtext(f"bndbox/{key}", f"no {key}")
                for key in ("xmin", "ymin", "xmax", "ymax")
            )
            x1, y1, x2, y2 = numbers(place, fields)
            is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
            corners = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
            yield (
                place,
                Box(
                    names.index(_name(file, item)),
                    *corners,
                    Kind.DIFFICULT if is_difficult else Kind.OBJECT,
                ),
            )

    return read_in_pixels(images, annotate)
