"""A user's own Flax module in the place of `YOLOv5`."""

import math

import flax.linen as nn
import jax

from jdet.errors import JdetError, require
from jdet.models.config import BOX_FIELDS, HIC_ANCHORS, ModelConfig
from jdet.models.network import YOLOv5
from jdet.models.variables import example_images
from jdet.nn import PLAIN, executing


def takes_config(module: nn.Module | None) -> bool:
    """Whether jdet can set the network's classes and anchors through its `config` field."""
    return module is None or isinstance(getattr(module, "config", None), ModelConfig)


def build_network(config: ModelConfig, module: nn.Module | None = None) -> nn.Module:
    """`YOLOv5`, or the user's module with this config if it takes one."""
    if module is None:
        return YOLOv5(config)
    return module.clone(config=config) if takes_config(module) else module


def config_of(module: nn.Module) -> ModelConfig:
    """The module's config, or else one with the levels and classes that its outputs show."""
    name, side = type(module).__name__, example_images().shape[1]
    try:
        hash(module)
    except TypeError:
        raise JdetError(f"the fields of {name} must be hashable: use tuples, not lists") from None
    if takes_config(module):
        return module.config
    with executing(PLAIN):
        logits, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), example_images())
    require(
        isinstance(logits, list | tuple) and {len(level.shape) for level in logits} == {5},
        f"{name} must return a list with (batch, rows, columns, anchors, 5 + classes) logits for "
        "each level, as jdet.models.Head does",
    )
    levels = tuple(round(math.log2(side / level.shape[1])) for level in logits)
    anchors = tuple(
        (HIC_ANCHORS[min(max(level - 2, 0), 3)] * output.shape[3])[: output.shape[3]]
        for level, output in zip(levels, logits, strict=True)
    )
    classes = logits[0].shape[4] - BOX_FIELDS
    return ModelConfig(depth=1, width=1, classes=classes, levels=levels, anchors=anchors)
