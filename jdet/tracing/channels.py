"""The walk over a model's jaxpr that finds which channels must be cut together."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from jdet.models.variables import LeafPath, Variables
from jdet.nn import BatchNorm, Conv
from jdet.tracing.labels import Axes, Labels
from jdet.tracing.layers import visiting
from jdet.tracing.rules import RULES, fixed_axes
from jdet.tracing.trace import called_jaxpr, shape_of, trace


@dataclasses.dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that the same batch normalisations produce.

    Attributes:
        norms: The module paths of those normalisations. A residual sum joins several.
        channels: The channels' numbers in the graph.
        frozen: Why they cannot be cut, or "".
        in_residual: Whether they are a residual sum, or on a branch that leaves and rejoins one.
    """

    norms: tuple[LeafPath, ...]
    channels: np.ndarray
    frozen: str
    in_residual: bool

    @property
    def name(self) -> str:
        """The path of the first block that produces the group."""
        first = self.norms[0]
        return "/".join(first[:-1] or first) + (f" +{len(self.norms) - 1}" * (len(self.norms) > 1))


@dataclasses.dataclass(frozen=True, eq=False)
class ChannelGraph:
    """Numbers the channels of a model, and says where each one appears.

    Attributes:
        axes: For each leaf of the variables and each of its axes, the channel at each position.
        count: The number of channels.
    """

    axes: dict[LeafPath, list[np.ndarray]]
    groups: list[ChannelGroup]
    count: int


def channel_graph(module: nn.Module, variables: Variables, *inputs: Any) -> ChannelGraph:
    """Trace `module.apply(variables, *inputs)` and group its channels. Shapes suffice as inputs."""
    layers: dict[LeafPath, nn.Module] = {}

    def note_layer(layer: nn.Module, _: Any, run: Callable[[], Any]) -> Any:
        layers[layer.path] = layer
        return run()

    with visiting(Conv | BatchNorm, note_layer):
        jaxpr = trace(module, variables, *inputs)

    labels = Labels()
    leaves: dict[LeafPath, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(variables):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        leaves[path] = [labels.fresh(length) for length in leaf.shape]
        if path[1:-1] not in layers:
            # Other layers check their variables' shapes; only a kernel's input follows the data.
            follows = leaf.ndim - 2 if path[-1] == "kernel" else None
            fixed = [axis for index, axis in enumerate(leaves[path]) if index != follows]
            labels.freeze(fixed, f"{'/'.join(path[1:])} has a fixed width")
    data = [fixed_axes(labels, shape_of(v), "they are inputs") for v in jaxpr.invars[len(leaves) :]]
    for output in _walk(jaxpr, [*leaves.values(), *data], labels):
        labels.freeze(output, "they are outputs")

    channels, reasons = labels.resolve()
    axes = {path: [channels[axis] for axis in leaf] for path, leaf in leaves.items()}
    norms = [path for path, layer in layers.items() if isinstance(layer, BatchNorm)]
    return ChannelGraph(axes, _groups(axes, norms, reasons), len(reasons))


def _walk(jaxpr: Jaxpr, inputs: list[Axes], labels: Labels) -> list[Axes]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Axes:
        if isinstance(variable, Literal) or variable not in known:
            return fixed_axes(labels, shape_of(variable), "they meet a constant")
        return known[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if body := called_jaxpr(equation):
            results = _walk(body, operands, labels)
        elif name in RULES:
            results = [RULES[name](labels, equation, operands)]
        else:
            reason = f"`{name}` has no pruning rule"
            labels.freeze([axis for operand in operands for axis in operand], reason)
            results = [fixed_axes(labels, shape_of(v), reason) for v in equation.outvars]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _groups(
    axes: dict[LeafPath, list[np.ndarray]], norms: list[LeafPath], reasons: np.ndarray
) -> list[ChannelGroup]:
    producers = collections.defaultdict(list)
    for norm in norms:
        for channel in axes["params", *norm, "scale"][0].tolist():
            producers[channel].append(norm)
    members = collections.defaultdict(list)
    for channel, its_norms in producers.items():
        members[tuple(its_norms), reasons[channel]].append(channel)

    # A kernel links the first channel that it reads to the first that it writes.
    kernels = [leaf for path, leaf in axes.items() if path[-1] == "kernel" and len(leaf) > 1]
    links = {(int(kernel[-2][0]), int(kernel[-1][0])) for kernel in kernels}
    on_a_loop = {source for source, sink in links if (sink, source) in links}
    return [
        ChannelGroup(
            its_norms,
            np.array(channels),
            reason,
            in_residual=len(its_norms) > 1 or channels[0] in on_a_loop,
        )
        for (its_norms, reason), channels in members.items()
    ]
