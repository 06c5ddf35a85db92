"""The files that `predict` writes, as it goes. None replaces a file that is there."""

import contextlib
import csv
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from jdet.boxes import Detections, xyxy_to_xywh
from jdet.data.sources import Picture, is_video
from jdet.data.video import writing_like
from jdet.errors import require, require_choice, require_free
from jdet.report.drawing import draw_detections
from jdet.report.predictions import Prediction

_FILES = {"json": "detections.json", "coco": "coco.json", "csv": "detections.csv"}
KINDS = ("images", "yolo", *_FILES)


class Seen(NamedTuple):
    """A picture that was read, and what was found in it."""

    picture: Picture
    size_wh: tuple[int, int]
    found: Detections


Writer = Callable[[Prediction, Seen | None], None]


@contextlib.contextmanager
def json_list(file: TextIO) -> Iterator[Callable[[Any], None]]:
    """Gives a function that writes a value into a JSON list, which is closed whatever happens."""
    separator = ""

    def add(value: Any) -> None:
        nonlocal separator
        file.write(f"{separator}\n{json.dumps(value)}")
        separator = ","

    file.write("[")
    try:
        yield add
    finally:
        file.write("\n]\n")


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


class Outputs:
    """Where each kind of result goes. Subfolders and suffixes are kept, so names cannot clash.

    Args:
        images: The names of all the sources, if they are known; their outputs are checked now.
    """

    def __init__(self, out: Path, kinds: Sequence[str], images: Sequence[str]) -> None:
        for kind in kinds:
            require_choice("kind of output", kind, KINDS)
        require(not out.is_file(), f"{out} is a file, not a folder")
        self._out, self._kinds = out, dict.fromkeys(kinds)
        files = {_absolute(name) for name in images}
        self._root = os.path.commonpath([file.parent for file in files]) if files else None
        paths = [out / name for kind, name in _FILES.items() if kind in kinds]
        if "images" in kinds:
            paths += [self._drawn(str(file)) for file in files]
        if "yolo" in kinds:
            paths += [self._rows(str(file), 0 if is_video(file.name) else None) for file in files]
        require(len(set(paths)) == len(paths), "two images would be written to one file")
        require_free(paths)

    @contextlib.contextmanager
    def writing(self, names: Sequence[str]) -> Iterator[list[Writer]]:
        """Gives a function for each kind."""
        self._out.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(getattr(self, f"_{kind}")(names)) for kind in self._kinds]

    def _relative(self, name: str) -> Path:
        return _absolute(name).relative_to(self._root) if self._root else Path(Path(name).name)

    def _drawn(self, name: str) -> Path:
        path, suffixes = self._out / self._relative(name), (".jpg", ".jpeg", ".mp4")
        added = ".mp4" if is_video(name) else ".jpg"
        return path if path.suffix.lower() in suffixes else Path(f"{path}{added}")

    def _rows(self, name: str, frame: int | None) -> Path:
        path = self._out / "labels" / self._relative(name)
        return path.with_name(path.stem + ("" if frame is None else f"_{frame}") + ".txt")

    def _open(self, kind: str, encoding: str = "utf-8") -> TextIO:
        path = self._out / _FILES[kind]
        return path.open("x", encoding=encoding, errors="backslashreplace", newline="")

    @contextlib.contextmanager
    def _images(self, names: Sequence[str]) -> Iterator[Writer]:
        add_frame: Any = None

        def write(prediction: Prediction, seen: Seen | None) -> None:
            nonlocal add_frame
            if seen is None:
                return
            drawn = draw_detections(seen.picture.load().pixels, seen.found, names)
            path = self._drawn(prediction.image)
            if prediction.frame is None:
                drawn.save(_claimed(path), quality=90)
                return
            if prediction.frame == 0:
                video.close()
                add_frame = video.enter_context(
                    writing_like(Path(prediction.image), _claimed(path))
                )
            add_frame(np.asarray(drawn))

        with contextlib.ExitStack() as video:
            yield write

    @contextlib.contextmanager
    def _yolo(self, _: Sequence[str]) -> Iterator[Writer]:
        def write(prediction: Prediction, seen: Seen | None) -> None:
            if seen is not None:
                xywh = xyxy_to_xywh(seen.found.xyxy) / np.tile(seen.size_wh, 2)
                rows = np.column_stack([seen.found.labels, xywh, seen.found.scores])
                np.savetxt(_claimed(self._rows(prediction.image, prediction.frame)), rows, "%g")

        yield write

    @contextlib.contextmanager
    def _json(self, _: Sequence[str]) -> Iterator[Writer]:
        with self._open("json") as file, json_list(file) as add:
            yield lambda prediction, _: add(prediction.to_json())

    @contextlib.contextmanager
    def _csv(self, _: Sequence[str]) -> Iterator[Writer]:
        with self._open("csv", "utf-8-sig") as file:  # Excel needs the mark to read UTF-8.
            table = csv.writer(file)
            table.writerow(("image", "frame", "label", "score", "x1", "y1", "x2", "y2"))
            yield lambda prediction, _: table.writerows(
                (
                    *(as_cell(prediction.image), prediction.frame, as_cell(found.label)),
                    *(f"{value:g}" for value in (found.score, *found.box)),
                )
                for found in prediction.detections
            )

    @contextlib.contextmanager
    def _coco(self, names: Sequence[str]) -> Iterator[Writer]:
        images: list[dict[str, Any]] = []
        count = 0

        def write(prediction: Prediction, seen: Seen | None) -> None:
            nonlocal count
            if seen is None:
                return
            image = {
                "id": len(images) + 1,
                "file_name": self._relative(prediction.image).as_posix(),
            }
            image |= {"width": seen.size_wh[0], "height": seen.size_wh[1]}
            images.append(image | ({} if prediction.frame is None else {"frame": prediction.frame}))
            for found, label in zip(prediction.detections, seen.found.labels.tolist(), strict=True):
                left, top, right, bottom = found.box
                box, count = [left, top, right - left, bottom - top], count + 1
                ids = {"id": count, "image_id": len(images), "category_id": label + 1}
                add(
                    ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "score": found.score}
                )

        categories = [{"id": index, "name": name} for index, name in enumerate(names, 1)]
        with self._open("coco") as file:
            file.write(f'{{"categories": {json.dumps(categories)},\n"annotations": ')
            try:
                with json_list(file) as add:
                    yield write
            finally:
                file.write(f',"images": {json.dumps(images)}}}\n')


def _absolute(name: str) -> Path:
    return Path(os.path.abspath(name))  # noqa: PTH100  A link keeps its own name.


def _claimed(path: Path) -> Path:
    require_free([path])
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
