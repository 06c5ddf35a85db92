"""The step, the loop, the optimiser and the L1 transformation."""

from jdet.training.run import Epoch, Run
from jdet.training.sparsity import add_l1_penalty, bn_scales

__all__ = ["Epoch", "Run", "add_l1_penalty", "bn_scales"]
