"""A validation split for data that comes without one."""

import collections
import dataclasses
import functools
import hashlib

import numpy as np

from jdet.console import say
from jdet.data.dataset import Dataset, Split
from jdet.errors import require

_EVERY = 5


def with_validation(dataset: Dataset) -> Dataset:
    """The dataset itself if it has a val split; otherwise one that holds out a fifth of train."""
    if "val" in dataset.readers or "train" not in dataset.readers:
        return dataset
    parts = functools.cache(lambda: _divide(dataset.split("train")))

    def read(name: str) -> Split:
        if name in ("train", "val"):
            return parts()[name == "val"]
        return dataclasses.replace(dataset.split(name, labelled=False), problems=())  # Now shown.

    readers = {name: functools.partial(read, name) for name in (*dataset.readers, "val")}
    return Dataset(dataset.names, readers)


def _divide(split: Split) -> tuple[Split, Split]:
    """Stratify by each image's rarest class, and keep identical files on one side."""
    copies = collections.defaultdict(list)
    for index, path in enumerate(split.images):
        copies[hashlib.sha256(path.read_bytes() if path.is_file() else b"").digest()].append(index)
    require(len(copies) > 1, "the data has no val split, and too few images to make one")
    frequency = np.bincount(split.labels)

    def rarest_class(images: list[int]) -> int:
        labels = split.labels[split.boxes_of(np.array(images))[0]]
        return min(labels, key=lambda label: (frequency[label], label), default=len(frequency))

    # Digests are a fixed shuffle that does not depend on file names.
    groups = sorted((copies[digest] for digest in sorted(copies)), key=rarest_class)
    held_out = np.sort(np.concatenate(groups[1::_EVERY]))
    say(f"The data has no val split: holding out {len(held_out)} of {len(split)} images.")
    return split.subset(np.setdiff1d(np.arange(len(split)), held_out)), split.subset(held_out)
