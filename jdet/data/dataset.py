"""Labelled images, whatever format they came from."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import chex
import numpy as np

from jdet.errors import require


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Image files and their boxes, as flat arrays.

    Attributes:
        xyxy: (boxes, 4), as fractions of the upright image.
        labels: (boxes,) class indices.
        starts: (images + 1,); image i owns boxes `starts[i]:starts[i + 1]`.
    """

    images: tuple[Path, ...]
    xyxy: np.ndarray
    labels: np.ndarray
    starts: np.ndarray

    def __post_init__(self) -> None:
        chex.assert_shape(self.xyxy, (len(self.labels), 4))
        chex.assert_shape(self.starts, (len(self.images) + 1,))

    @classmethod
    def from_rows(
        cls, images: Sequence[Path], rows: Sequence[Sequence[Sequence[float]]]
    ) -> "Split":
        """Build a split from each image's rows of class, left, top, right and bottom."""
        table = np.array([row for image in rows for row in image], np.float32).reshape(-1, 5)
        starts = np.cumsum([0, *map(len, rows)])
        return cls(tuple(images), table[:, 1:], table[:, 0].astype(np.int32), starts)

    def __len__(self) -> int:
        return len(self.images)

    def boxes_of(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All boxes of the given images: the index of each, and its image's place in `images`."""
        counts = self.starts[images + 1] - self.starts[images]
        owners = np.repeat(np.arange(len(images)), counts)
        within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return self.starts[images][owners] + within, owners

    def subset(self, images: np.ndarray) -> "Split":
        """The split of just these images."""
        boxes, _ = self.boxes_of(images)
        starts = np.concatenate([[0], np.cumsum(np.diff(self.starts)[images])])
        paths = tuple(self.images[index] for index in images)
        return Split(paths, self.xyxy[boxes], self.labels[boxes], starts)

    def fingerprint(self) -> str:
        """A digest of the file names and boxes. Moving the set does not change it."""
        digest = hashlib.sha256(ascii([path.name for path in self.images]).encode())
        for array in (self.xyxy, self.labels, self.starts):
            digest.update(array.tobytes())
        return digest.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Class names, and a reader for each split. A split is read when first asked for."""

    names: tuple[str, ...]
    readers: Mapping[str, Callable[[], Split]]
    _read: dict[str, Split] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def split(self, name: str) -> Split:
        """Read and check the named split."""
        require(
            name in self.readers, f"the data has no {name!r} split, only {', '.join(self.readers)}"
        )
        if name not in self._read:
            self._read[name] = self.readers[name]()
        split = self._read[name]
        require(len(split.labels), f"the {name} split has {len(split)} images but no labelled box")
        return split
