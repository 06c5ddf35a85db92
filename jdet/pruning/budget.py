"""Which channels go, for a model of a given size or cost."""

import math

import numpy as np

from jdet.errors import require
from jdet.options import WIDTH_STEP
from jdet.pruning.costs import MEASURES, Costs
from jdet.pruning.planning import PruningPlan

_TOLERANCE = 0.02
_TIME = MEASURES.index("time")


def require_budget(costs: Costs, measure: str, share: float) -> None:
    """Refuse a share of the "parameters" or "flops" that no cut reaches; name the least."""
    least = costs(np.minimum(costs.widths, WIDTH_STEP))[MEASURES.index(measure)]
    rounding = 10 ** (2 - math.floor(math.log10(least)))
    require(
        least <= share,
        f"cannot keep only {share:g} of the {measure.replace('flops', 'FLOPs')}: the smallest "
        f"budget that this model can meet is {math.ceil(least * rounding) / rounding:g}",
    )


def plan_by_budget(costs: Costs, importance: np.ndarray, measure: str, share: float) -> PruningPlan:
    """Keep this share of the "parameters" or "flops", in widths that are multiples of 8.

    Each step cuts the block of channels with the least importance for what it saves. Time counts
    as a saving too, until it has fallen to the same share.
    """
    require_budget(costs, measure, share)
    which = MEASURES.index(measure)
    ranked = [g.channels[np.argsort(-importance[g.channels], kind="stable")] for g in costs.groups]
    targets = np.ones(len(MEASURES))
    targets[[which, _TIME]] = share

    widths = costs.widths
    while (now := costs(widths))[which] > share:
        narrower = _narrower(widths)
        after = costs(_each_changed(widths, narrower))
        losses = [
            importance[r[a:b]].sum() for r, a, b in zip(ranked, narrower, widths, strict=True)
        ]
        savings = (now - after) @ (np.maximum(now / targets - 1, 0) / targets)
        prices = np.where(narrower < widths, losses / np.maximum(savings, 1e-30), np.inf)
        overshoots = (after[:, which] < share * (1 - _TOLERANCE)) | (narrower == widths)
        chosen = np.lexsort((prices, overshoots))[0]
        widths = _each_changed(widths, narrower)[chosen]

    keep = np.ones(costs.graph.count, bool)
    for channels, width in zip(ranked, _topped_up(costs, widths, which, share), strict=True):
        keep[channels[width:]] = False
    return PruningPlan(costs.graph, keep)


def _narrower(widths: np.ndarray) -> np.ndarray:
    """The next multiple below each width, or the width itself if there is none."""
    return np.where(widths > WIDTH_STEP, (widths - 1) // WIDTH_STEP * WIDTH_STEP, widths)


def _each_changed(widths: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A row for each group, in which it alone has its other width."""
    return widths[..., None, :] + (others - widths)[..., None] * np.eye(widths.shape[-1], dtype=int)


def _topped_up(costs: Costs, widths: np.ndarray, which: int, share: float) -> np.ndarray:
    """If the last cut went too far: put a block back, in exchange for another if need be."""
    while (now := costs(widths)[which]) < share * (1 - _TOLERANCE):
        starts = np.vstack([widths, _each_changed(widths, _narrower(widths))])
        wider = np.where(starts + WIDTH_STEP <= costs.widths, starts + WIDTH_STEP, starts)
        options = np.vstack([widths, *_each_changed(starts, wider)])
        shares = costs(options)[:, which]
        best = np.where(shares <= share, shares, 0).argmax()
        if shares[best] <= now:
            break
        widths = options[best]
    return widths
