"""What a model would cost at other widths."""

import collections
import math
from typing import Any

import flax.linen as nn
import numpy as np

from jdet.models.variables import LeafPath, Variables
from jdet.pruning.planning import prunable_groups
from jdet.tracing import ChannelGraph
from jdet.tracing.layers import KERNEL_LAYERS, output_shapes

MEASURES = ("parameters", "flops", "time")
_FLOPS_FOR_A_FEATURE = 250  # Storing and activating a value takes a CPU about this long.


class Costs:
    """Parameters, FLOPs and estimated time, as shares of the whole model's.

    Attributes:
        groups: Those that can be cut, residual ones included.
        widths: Their present widths.
    """

    def __init__(
        self, graph: ChannelGraph, module: nn.Module, variables: Variables, *inputs: Any
    ) -> None:
        self.graph, self.groups = graph, prunable_groups(graph, residuals=True)
        self.widths = np.array([len(group.channels) for group in self.groups], int)
        self._pixels: dict[LeafPath, int] = collections.Counter()
        for layer, shape in output_shapes(KERNEL_LAYERS, module, variables, *inputs):
            self._pixels["params", *layer, "kernel"] += math.prod(shape[:-1])
        # An axis shortens by one for each place in it of a channel that is cut.
        firsts = np.array([group.channels[0] for group in self.groups], int)
        self._axes = {
            path: [(len(axis), (axis[:, None] == firsts).sum(0)) for axis in axes]
            for path, axes in graph.axes.items()
            if path[0] == "params"
        }
        self._whole = self._totals(self.widths)

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        """From (..., groups) widths to (..., 3) shares, in the order of `MEASURES`."""
        return self._totals(widths) / self._whole

    def _totals(self, widths: np.ndarray) -> np.ndarray:
        parameters, flops, features = np.zeros((3, *widths.shape[:-1]))
        removed = (self.widths - widths).astype(float)
        for path, axes in self._axes.items():
            lengths = [length - removed @ places for length, places in axes]
            parameters = parameters + math.prod(lengths)
            if path in self._pixels:
                flops = flops + 2 * self._pixels[path] * math.prod(lengths)
                features = features + self._pixels[path] * lengths[-1]
        return np.stack([parameters, flops, flops + _FLOPS_FOR_A_FEATURE * features], -1)
