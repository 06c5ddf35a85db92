"""Which channels go."""

import dataclasses
from typing import Any

import numpy as np
from flax.traverse_util import path_aware_map

from jdet.errors import require
from jdet.tracing import ChannelGraph, ChannelGroup


@dataclasses.dataclass(frozen=True, eq=False)
class PruningPlan:
    """The channels of a graph that stay. `str(plan)` lists each group's fate."""

    graph: ChannelGraph
    keep: np.ndarray
    residuals: bool = True

    def __str__(self) -> str:
        width = max((len(group.name) for group in self.graph.groups), default=0)
        lines = []
        for group in self.graph.groups:
            kept, reason = self.keep[group.channels].sum(), why_spared(group, self.residuals)
            lines.append(
                f"{group.name:{width}} {len(group.channels):5} -> {kept:4}  {reason}".rstrip()
            )
        return "\n".join(lines)


def why_spared(group: ChannelGroup, residuals: bool) -> str:
    """Why the group is neither penalised nor cut; "" if it is prunable."""
    if group.frozen:
        return f"frozen: {group.frozen}"
    return "spared: in a residual block" if group.in_residual and not residuals else ""


def prunable_groups(graph: ChannelGraph, residuals: bool = False) -> list[ChannelGroup]:
    """The groups that may be cut. The building paper leaves residual blocks whole."""
    return [group for group in graph.groups if not why_spared(group, residuals)]


def prunable_mask(
    graph: ChannelGraph, params: Any, name: str = "scale", residuals: bool = False
) -> Any:
    """A tree like `params` that is true at the "scale" (γ) or "bias" (β) of prunable layers."""
    paths = {(*norm, name) for group in prunable_groups(graph, residuals) for norm in group.norms}
    return path_aware_map(lambda path, _: path in paths, params)


def require_ratio(ratio: float) -> None:
    """Refuse a pruning ratio outside [0, 1)."""
    require(0 <= ratio < 1, f"ratio must be at least 0 and below 1, not {ratio}")


def plan_by_ratio(
    graph: ChannelGraph, importance: np.ndarray, ratio: float, residuals: bool = False
) -> PruningPlan:
    """Cut the least important `ratio` of all prunable channels, by one global threshold.

    A group that would be emptied keeps its most important channel.
    """
    require_ratio(ratio)
    groups = prunable_groups(graph, residuals)
    require(groups, "the model has no channel that can be pruned")
    candidates = np.concatenate([group.channels for group in groups])
    weakest_first = candidates[np.argsort(importance[candidates], kind="stable")]
    keep = np.ones(graph.count, bool)
    keep[weakest_first[: int(ratio * len(candidates))]] = False
    for group in groups:
        if not keep[group.channels].any():
            keep[group.channels[importance[group.channels].argmax()]] = True
    return PruningPlan(graph, keep, residuals)
