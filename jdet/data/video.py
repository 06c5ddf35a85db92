"""Reading and writing video, a frame at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jdet.data.problems import FileError

VIDEO_SUFFIXES = (".asf", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")
# A playlist that is named like a video could otherwise open other files, or the network.
_CONTAINERS = {"format_whitelist": "asf,avi,matroska,mov,mpeg,mpegvideo", "protocol_whitelist": ""}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import av

    try:
        with path.open("rb") as file, av.open(file, container_options=_CONTAINERS) as container:
            yield container.streams.video[0]
    except IndexError:
        raise FileError("cannot read the video: it has no pictures", path) from None
    except (av.FFmpegError, OSError, ValueError) as error:
        raise FileError(f"cannot read the video: {error}", path) from None


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Each frame as RGB uint8, turned as a player would show it."""
    with _opened(path) as stream:
        for frame in stream.container.decode(stream):
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def read_frame(path: Path, index: int) -> np.ndarray:
    """One frame, counted from 0."""
    return next(itertools.islice(read_frames(path), index, None))


@contextlib.contextmanager
def writing_like(source: Path, path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds a frame to an H.264 file with the source's frame rate."""
    import av

    with _opened(source) as original:
        rate = Fraction(original.average_rate or 25).limit_denominator(1001)
    with path.open("xb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("h264", rate, {"preset": "veryfast"})

        def add(pixels: np.ndarray) -> None:
            if not (codec := stream.codec_context).is_open:  # H.264 wants even sides.
                codec.height, codec.width = (side + side % 2 for side in pixels.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))

        try:
            yield add
        finally:
            container.mux(stream.encode())
