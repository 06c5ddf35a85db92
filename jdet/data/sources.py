"""What `predict` is given, as a stream of pictures."""

import collections
import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jdet.data.images import IMAGE_SUFFIXES, ImageSource, Resized, find_files, load_image
from jdet.data.video import VIDEO_SUFFIXES, read_frame, read_frames
from jdet.errors import JdetError, require

Sources = ImageSource | Iterable[ImageSource]

_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_AHEAD = min(os.cpu_count() or 1, 8)


class Picture(NamedTuple):
    """An image, a frame of a video, or the error that ended a video.

    Attributes:
        name: Its file, or "image N" for one in memory.
        fetch: Gives the content again later, without keeping a stream's pixels alive.
    """

    name: str
    content: ImageSource | JdetError
    frame: int | None = None
    fetch: Callable[[], ImageSource] | None = None

    def load(self, long_side: int | None = None) -> Resized:
        """Decode it."""
        if isinstance(self.content, JdetError):
            raise self.content
        return load_image(self.content, long_side)


def is_video(name: str) -> bool:
    """Whether a file is named like a video."""
    return name.lower().endswith(VIDEO_SUFFIXES)


def expand(sources: Sources) -> Iterable[tuple[str, Any]]:
    """Each file or image by name. It is a list unless the sources are an iterator of pixels."""
    if hasattr(sources, "shape"):  # An array of any library.
        sources = np.asarray(sources)
    is_batch = isinstance(sources, np.ndarray) and sources.ndim == 4
    is_single = isinstance(sources, str | os.PathLike | Image.Image | np.ndarray) and not is_batch
    items: Any = [sources] if is_single else sources
    if isinstance(items, Iterator):
        require(first := list(itertools.islice(items, 1)), "no image was given")
        items = itertools.chain(first, items)
        items = list(items) if isinstance(first[0], str | os.PathLike) else items
    named = (pair for index, item in enumerate(items) for pair in _named(index, item))
    if isinstance(items, Iterator):
        return named
    require(listed := list(dict(named).items()), "no image was given")
    return listed


def _named(index: int, item: ImageSource) -> list[tuple[str, Any]]:
    if not isinstance(item, str | os.PathLike):
        return [(f"image {index}", item)]
    places = [Path(item)]
    if not os.path.exists(item) and glob.has_magic(pattern := os.fspath(item)):  # noqa: PTH110
        matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
        places = [path for path in matches if path.is_dir() or path.suffix.lower() in _SUFFIXES]
    files = [Path(file) for place in places for file in find_files(place, _SUFFIXES)]
    require(files, f"no images in {item}")
    return [(str(file), file) for file in files]


def pictures(named: Iterable[tuple[str, Any]]) -> Iterator[Picture]:
    """The images, and the frames of the videos."""
    for name, item in named:
        if isinstance(item, Path) and is_video(name):
            yield from _frames(item)
        elif isinstance(item, Path) or isinstance(named, Sequence):
            yield Picture(name, item, fetch=functools.partial(_same, item))
        else:  # A camera may reuse its buffer for the next image.
            yield Picture(name, item.copy() if hasattr(item, "copy") else item)


def _same(item: ImageSource) -> ImageSource:
    return item


def _frames(path: Path) -> Iterator[Picture]:
    try:
        for index, pixels in enumerate(read_frames(path)):
            yield Picture(str(path), pixels, index, functools.partial(read_frame, path, index))
    except JdetError as error:
        yield Picture(str(path), error)


def decoded_ahead(
    stream: Iterable[Picture], long_side: int | None
) -> Iterator[tuple[Picture, Callable[[], Resized]]]:
    """Threads decode the next few pictures while the device works on this one."""
    started: collections.deque[tuple[Picture, Callable[[], Resized]]] = collections.deque()
    with ThreadPoolExecutor(_AHEAD) as threads:
        for picture in stream:
            load = functools.partial(picture.load, long_side)
            # The first is wanted at once, so a thread would only add its own start.
            started.append((picture, threads.submit(load).result if started else load))
            if len(started) > _AHEAD:
                yield started.popleft()
    yield from started
