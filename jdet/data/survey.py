"""What the headers and ends of many images tell: sizes, damage and copies."""

import filecmp
import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jdet.data.dataset import Split
from jdet.data.images import load_image, upright_size
from jdet.data.problems import FileError, Problem, announce
from jdet.storage import remembered

_TAIL_BYTES = 4096
_WHOLE_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # Of JPEG and PNG.


class Survey(NamedTuple):
    """Each image's upright size, zeros if it is unreadable, and a digest of its length and end."""

    sizes_wh: np.ndarray
    digests: list[bytes]
    problems: list[Problem]


def survey_images(images: Sequence[Path]) -> Survey:
    """Read each header, and decode the files that do not end as whole ones do."""
    return remembered(lambda: _survey(images), images, "survey")


def _survey(images: Sequence[Path]) -> Survey:
    sizes, digests, problems = np.zeros((len(images), 2), int), [b""] * len(images), []
    for index, image in enumerate(images):
        try:
            size_wh = upright_size(image)
            with image.open("rb", buffering=0) as file:
                length = file.seek(0, os.SEEK_END)
                file.seek(max(length - _TAIL_BYTES, 0))
                tail = file.read(_TAIL_BYTES)
            if not tail.endswith(_WHOLE_ENDINGS):
                load_image(image, 32)
        except FileError as error:
            problems.append(Problem("Unreadable images, skipped", image, error.problem.message))
            continue
        sizes[index], digests[index] = size_wh, hashlib.md5(b"%d %b" % (length, tail)).digest()
    return Survey(sizes, digests, problems)


def shared_images(splits: Mapping[str, Split], surveys: Mapping[str, Survey]) -> list[Problem]:
    """The images of each split that are also, byte for byte, in an earlier one."""
    problems = []
    for earlier, later in itertools.combinations(splits, 2):
        seen = dict(zip(surveys[earlier].digests, splits[earlier].images, strict=True))
        problems += [
            Problem(f"Images in both {earlier} and {later}", image, f"same as {seen[digest]}")
            for digest, image in zip(surveys[later].digests, splits[later].images, strict=True)
            if digest and digest in seen and filecmp.cmp(image, seen[digest], shallow=False)
        ]
    return problems


def note_shared_images(splits: Mapping[str, Split]) -> None:
    """Say so if the splits share images, since that flatters scores."""
    surveys = {name: survey_images(split.images) for name, split in splits.items()}
    announce(shared_images(splits, surveys))
