"""Flax blocks that work alone in any model, and that the pruner can resize."""

from jdet.nn.activations import ACTIVATIONS, mish, rrelu
from jdet.nn.blocks import C3, SPP, SPPF, Bottleneck, Focus
from jdet.nn.conv_block import BatchNorm, Conv, ConvBlock
from jdet.nn.execution import PLAIN, Execution, executing
from jdet.nn.resampling import max_pool, upsample

__all__ = [
    "ACTIVATIONS",
    "C3",
    "PLAIN",
    "SPP",
    "SPPF",
    "BatchNorm",
    "Bottleneck",
    "Conv",
    "ConvBlock",
    "Execution",
    "Focus",
    "executing",
    "max_pool",
    "mish",
    "rrelu",
    "upsample",
]
