"""Charts, as Matplotlib figures. Call `savefig` on one to write it."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jdet.boxes import area, xyxy_to_xywh
from jdet.console import printable
from jdet.data import Split

_SMALLEST_AREA = 1e-6


def plot_objects(split: Split, names: Sequence[str], quartiles: Sequence[float] = ()) -> Figure:
    """How many objects each class has, where they lie, and how much of their image they cover.

    Args:
        quartiles: A paper's quartiles of area, to mark for comparison.
    """
    objects, figure = split.objects(), Figure((13, 4.2), layout="constrained")
    counts, places, areas = figure.subplots(1, 3)
    counts.barh(range(len(names)), np.bincount(objects.labels, minlength=len(names)))
    counts.set_yticks(range(len(names)), list(map(printable, names)), parse_math=False)
    counts.set(title="(a) Instances", xlabel="objects", ylim=(len(names) - 0.5, -0.5))

    x, y = xyxy_to_xywh(objects.xyxy)[:, :2].T
    figure.colorbar(
        places.hist2d(x, y, bins=32, range=[[0, 1], [0, 1]], cmap="Blues")[3], label="objects"
    )
    places.set(title="(b) Locations", xlabel="x", ylabel="y", ylim=(1, 0), aspect=1)

    areas.hist(area(objects.xyxy).clip(_SMALLEST_AREA), bins=np.geomspace(_SMALLEST_AREA, 1, 61))
    areas.set(title="(c) Areas", xlabel="share of the image", ylabel="objects", xscale="log")
    if len(quartiles):
        areas.vlines(
            quartiles,
            *areas.get_ylim(),
            colors="black",
            linestyles="dashed",
            label="the paper's quartiles",
        )
        areas.legend()
    return figure
