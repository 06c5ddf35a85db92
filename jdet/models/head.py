"""The detection head, and the decoding of its logits."""

import math
from collections.abc import Sequence

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdet.models.config import BOX_FIELDS, ModelConfig
from jdet.nn import Conv
from jdet.nn.conv_block import Initializer, fan_in_uniform


class Head(nn.Module):
    """One biased 1×1 convolution for each level. `inference.sparse_head` reads its variables."""

    config: ModelConfig

    @nn.compact
    def __call__(self, features: dict[int, Array]) -> list[Array]:
        fields = BOX_FIELDS + self.config.classes
        logits = []
        for level, anchors in zip(self.config.levels, self.config.anchors, strict=True):
            x = features[level]
            bias_init = _bias_with_priors(x.shape[-1], 2**level, self.config.classes)
            x = Conv(len(anchors) * fields, bias_init=bias_init, name=f"p{level}")(x)
            logits.append(x.reshape(*x.shape[:3], len(anchors), fields))
        return logits


def _bias_with_priors(fan_in: int, stride: int, classes: int) -> Initializer:
    """Start by expecting eight objects in a 640 px image, of evenly spread classes."""
    objectness = math.log(8 / (640 / stride) ** 2)
    priors = np.array(
        [0, 0, 0, 0, objectness] + [math.log(0.6 / (classes - 0.99))] * classes, np.float32
    )
    return lambda key, shape: fan_in_uniform(fan_in)(key, shape) + np.resize(priors, shape)


def decode_box(logits: Array, anchor_wh: Array, axis: int = -1) -> tuple[Array, Array]:
    """Four box logits as a centre, in cells from the cell's corner, and a size in anchor units."""
    offset, size = jnp.split(2 * jax.nn.sigmoid(logits), 2, axis)
    return offset - 0.5, jnp.square(size) * anchor_wh


def decode(logits: Sequence[Array], config: ModelConfig) -> Array:
    """Logits as (batch, candidates, 5 + classes), ordered by level, anchor, row and column.

    A row holds the box's centre and size in pixels, objectness, and the class probabilities.
    """
    decoded = []
    for level, stride, anchors in zip(logits, config.strides, config.anchors, strict=True):
        chex.assert_shape(level, (None, None, None, len(anchors), BOX_FIELDS + config.classes))
        batch, rows, columns, count, fields = level.shape
        # A plane for each field, since runtimes are slow on a last axis of two.
        planes = level.reshape(batch, rows, columns, -1).transpose(0, 3, 1, 2)
        planes = planes.reshape(batch, count, fields, -1)
        offset, size = decode_box(planes[:, :, :4], jnp.asarray(anchors)[None, ..., None], axis=2)
        cell = jnp.stack(jnp.meshgrid(jnp.arange(columns), jnp.arange(rows))).reshape(1, 1, 2, -1)
        parts = [(offset + cell) * stride, size, jax.nn.sigmoid(planes[:, :, 4:])]
        decoded.append(jnp.concatenate(parts, 2).mT.reshape(batch, -1, fields))
    return jnp.concatenate(decoded, 1)
