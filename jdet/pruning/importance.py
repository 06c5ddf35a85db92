"""How much each channel matters."""

import numpy as np
from flax.traverse_util import flatten_dict

from jdet.models.variables import Variables
from jdet.tracing import ChannelGraph


def scales_by_layer(variables: Variables) -> dict[str, np.ndarray]:
    """The γ of each conv block, by its path."""
    leaves = flatten_dict(variables["params"]).items()
    return {"/".join(path[:-2]): leaf for path, leaf in leaves if path[-2:] == ("bn", "scale")}


def scale_importance(
    graph: ChannelGraph, variables: Variables, with_bias: bool = False
) -> np.ndarray:
    """Each channel's |γ|, plus its |β| if `with_bias`; the mean where several layers share it."""
    flat = flatten_dict(variables)
    total, layers = np.zeros(graph.count), np.zeros(graph.count)
    for norm in dict.fromkeys(norm for group in graph.groups for norm in group.norms):
        (channels,) = graph.axes["params", *norm, "scale"]
        np.add.at(layers, channels, 1)
        for name in ("scale", "bias") if with_bias else ("scale",):
            np.add.at(total, channels, np.abs(flat["params", *norm, name]))
    return total / np.maximum(layers, 1)
