"""Involution (Li et al., 2021): each pixel makes its own kernel, shared by a group of channels."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jdet.errors import require
from jdet.nn.conv_block import Conv, ConvBlock

GROUP_CHANNELS = 16


def involve(x: Array, kernels: Array) -> Array:
    """Apply (batch, height, width, groups, K²) kernels, in reading order, to zero-padded NHWC `x`.

    A group is a run of consecutive channels. The kernel's rows are taken one at a time, so that
    neither this nor its gradient holds K² shifted copies of `x`.
    """
    chex.assert_shape(kernels, (*x.shape[:3], None, None))
    (_, height, width, _), (groups, taps) = x.shape, kernels.shape[3:]
    size = math.isqrt(taps)
    require(size % 2 == 1 and size**2 == taps, "an involution's kernel size must be odd")
    require(x.shape[3] % groups == 0, f"{x.shape[3]} channels do not divide into {groups} groups")
    margin = (size // 2, size // 2)
    padded = jnp.pad(x.reshape(*x.shape[:3], groups, -1), [(0, 0), margin, margin, (0, 0), (0, 0)])
    rows = jnp.moveaxis(kernels.reshape(*kernels.shape[:4], size, size), 4, 0).astype(jnp.float32)

    @jax.checkpoint
    def add_row(total: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        top, weights = row
        band = jax.lax.dynamic_slice_in_dim(padded, top, height, axis=1)
        for left in range(size):
            total += band[:, :, left : left + width] * weights[..., left : left + 1]
        return total, None

    zeros = jnp.zeros((*kernels.shape[:4], padded.shape[4]), jnp.float32)
    total, _ = jax.lax.scan(add_row, zeros, (jnp.arange(size), rows))
    return total.reshape(x.shape).astype(x.dtype)


class Involution(nn.Module):
    """Makes each pixel's kernels with a 1×1 conv block and a linear layer, and applies them.

    It starts as the identity, so that inserting it does not undo pretrained layers after it.

    Attributes:
        groups: Default: one for every 16 channels.
        reduction: The conv block has this many times fewer channels than the input.
    """

    kernel_size: int = 7
    groups: int | None = None
    reduction: int = 4

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        chex.assert_rank(x, 4)
        groups, taps = self.groups or max(x.shape[-1] // GROUP_CHANNELS, 1), self.kernel_size**2
        hidden = ConvBlock(max(x.shape[-1] // self.reduction, 1), activation="relu", name="reduce")

        def centre_taps(key: Array, shape: tuple[int, ...]) -> Array:
            return (jnp.arange(shape[0]) % taps == taps // 2).astype(jnp.float32)

        span = Conv(
            groups * taps, bias_init=centre_taps, kernel_init=nn.initializers.zeros, name="span"
        )
        return involve(x, span(hidden(x, train)).reshape(*x.shape[:3], groups, taps))


class PointInvolution(nn.Module):
    """The K = 1 form in HIC-YOLOv5's released code: a gain for each group, from one conv block."""

    activation: str = "silu"

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        groups = max(x.shape[-1] // GROUP_CHANNELS, 1)
        gains = ConvBlock(groups, activation=self.activation, name="gains")(x, train)
        return involve(x, gains[..., None])
