"""The convolutional block attention module (Woo et al., 2018), in HIC-YOLOv5's form."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jdet.nn.conv_block import Conv, ConvBlock


class CBAM(nn.Module):
    """Gates channels by their mean and maximum over pixels, then pixels by those over channels.

    Neither gate has a bias or batch normalisation.
    """

    reduction: int = 16
    kernel_size: int = 7

    @nn.compact
    def __call__(self, x: Array) -> Array:
        chex.assert_rank(x, 4)
        wide, channels = x.astype(jnp.float32), x.shape[-1]
        squeeze = Conv(max(channels // self.reduction, 1), name="squeeze")
        excite = Conv(channels, name="excite")
        mean, peak = (
            excite(jax.nn.relu(squeeze(pool(wide, (1, 2), keepdims=True))))
            for pool in (jnp.mean, jnp.max)
        )
        wide *= jax.nn.sigmoid((mean + peak).astype(jnp.float32))
        maps = jnp.concatenate([pool(wide, -1, keepdims=True) for pool in (jnp.mean, jnp.max)], -1)
        wide *= jax.nn.sigmoid(Conv(1, self.kernel_size, name="spatial")(maps).astype(jnp.float32))
        return wide.astype(x.dtype)


class CBAMBottleneck(nn.Module):
    """A residual bottleneck whose branch ends in CBAM with a 3×3 spatial gate."""

    activation: str = "silu"

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        block, channels = functools.partial(ConvBlock, activation=self.activation), x.shape[-1]
        branch = block(max(channels // 2, 1), name="pointwise")(x, train)
        branch = block(channels, 3, name="spatial")(branch, train)
        return x + CBAM(kernel_size=3, name="gates")(branch)
