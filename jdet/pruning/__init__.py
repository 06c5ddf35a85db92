"""Channel pruning as three pure steps: score, plan, cut."""

from jdet.pruning.importance import scale_importance
from jdet.pruning.planning import PruningPlan, plan_by_ratio, prunable_groups, prunable_mask
from jdet.pruning.recalibration import recalibrate
from jdet.pruning.surgery import cut, fold_constants, silence

__all__ = [
    "PruningPlan",
    "cut",
    "fold_constants",
    "plan_by_ratio",
    "prunable_groups",
    "prunable_mask",
    "recalibrate",
    "scale_importance",
    "silence",
]
