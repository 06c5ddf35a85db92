"""The YOLOv5 network: backbone, neck and head, with features keyed by level."""

import functools
import itertools

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jdet.models.config import ModelConfig
from jdet.models.head import Head
from jdet.nn import C3, SPP, ConvBlock, Focus, upsample

Features = dict[int, Array]


class Backbone(nn.Module):
    """A stem, then one downsampling block and one C3 for each level."""

    config: ModelConfig

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Features:
        config, activation = self.config, self.config.activation
        is_v5, top = config.version == "v5.0", config.levels[-1]
        repeats = {2: 3, 3: 9 if is_v5 else 6, 4: 9, 5: 3}
        if is_v5:
            x = Focus(config.channels(1), activation, name="stem")(images, train)
        else:
            x = ConvBlock(config.channels(1), 6, 2, activation, name="stem")(images, train)
        features = {}
        for level in range(2, top + 1):
            width, count = config.channels(level), config.repeats(repeats[level])
            x = ConvBlock(width, 3, 2, activation, name=f"down{level}")(x, train)
            stage = functools.partial(C3, width, count, activation=activation, name=f"stage{level}")
            pool = functools.partial(SPP, width, activation, name="pool")
            if level < top:
                x = stage()(x, train)
            elif is_v5:
                x = stage(residual=False)(pool()(x, train), train)
            else:
                x = pool()(stage()(x, train), train)
            features[level] = x
        return features


class Neck(nn.Module):
    """A top-down path, then a bottom-up one (FPN and PAN)."""

    config: ModelConfig

    @nn.compact
    def __call__(self, features: Features, train: bool = False) -> Features:
        config = self.config
        block = functools.partial(ConvBlock, activation=config.activation)

        def fuse(name: str, level: int, *inputs: Array) -> Array:
            c3 = C3(config.channels(level), config.repeats(3), False, config.activation, name=name)
            return c3(jnp.concatenate(inputs, -1), train)

        steps = list(itertools.pairwise(config.levels))
        x, laterals = features[config.levels[-1]], {}
        for lower, upper in reversed(steps):
            laterals[upper] = block(config.channels(lower), name=f"lateral_p{upper}")(x, train)
            x = fuse(f"top_down_p{lower}", lower, upsample(laterals[upper]), features[lower])
        outputs = {config.levels[0]: x}
        for lower, upper in steps:
            x = block(config.channels(lower), 3, 2, name=f"down_p{upper}")(x, train)
            x = outputs[upper] = fuse(f"bottom_up_p{upper}", upper, x, laterals[upper])
        return outputs


class YOLOv5(nn.Module):
    """Maps RGB images in 0..1 to logits: (batch, rows, columns, anchors, 5 + classes) a level."""

    config: ModelConfig

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> list[Array]:
        chex.assert_shape(images, (None, None, None, 3))
        chex.assert_type(images, float)
        for side in images.shape[1:3]:
            chex.assert_is_divisible(side, self.config.strides[-1])
        features = Backbone(self.config, name="backbone")(images, train)
        features = Neck(self.config, name="neck")(features, train)
        return Head(self.config, name="head")(features)
