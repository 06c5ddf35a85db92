"""Involution (Li et al., 2021): each pixel makes its own kernel, shared by a group of channels."""

import functools
import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jdet.errors import require
from jdet.nn.conv_block import Conv, ConvBlock
from jdet.nn.execution import current_execution
from jdet.runtime import unfused_on_cpu

GROUP_CHANNELS = 16


def involve(x: Array, kernels: Array) -> Array:
    """Apply (batch, height, width, groups, K²) kernels, in reading order, to zero-padded NHWC `x`.

    A group is a run of consecutive channels. The kernel's rows are taken one at a time, so that
    neither this nor its gradient holds K² shifted copies of `x`.
    """
    chex.assert_shape(kernels, (*x.shape[:3], None, None))
    groups, taps = kernels.shape[3:]
    size = math.isqrt(taps)
    require(size % 2 == 1 and size**2 == taps, "an involution's kernel size must be odd")
    require(x.shape[3] % groups == 0, f"{x.shape[3]} channels do not divide into {groups} groups")
    # With groups last, every product runs along the vector units.
    planes = jnp.moveaxis(x.reshape(*x.shape[:3], groups, -1), 4, 0)
    weights = jnp.moveaxis(kernels, 4, 0).reshape(size, size, *kernels.shape[:4])
    if current_execution().tuned:
        planes, weights = unfused_on_cpu((planes, weights))
        total = unfused_on_cpu(
            _with_gradient(planes.astype(jnp.float32), weights.astype(jnp.float32))
        )
    else:
        total = _weighted_sum(planes.astype(jnp.float32), weights.astype(jnp.float32))
    return jnp.moveaxis(total, 0, 4).reshape(x.shape).astype(x.dtype)


def _padded(array: Array, size: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 3) + [(size // 2, size // 2)] * 2 + [(0, 0)])


def _shifted(padded: Array, top: Array, size: int) -> list[Array]:
    """What each tap of one kernel row sees of (..., height, width, groups)."""
    height, width = (side - size + 1 for side in padded.shape[-3:-1])
    band = lax.dynamic_slice_in_dim(padded, top, height, axis=-3)
    return [band[..., left : left + width, :] for left in range(size)]


def _weighted_sum(planes: Array, weights: Array) -> Array:
    """Of planes (channels in a group, batch, height, width, groups), by (K, K, batch, ...)."""
    size = len(weights)
    padded = _padded(planes, size)

    @jax.checkpoint
    def add_row(total: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        top, taps = row
        for seen, tap in zip(_shifted(padded, top, size), taps, strict=True):
            total += seen * tap[None]
        return total, None

    return lax.scan(add_row, jnp.zeros_like(planes), (jnp.arange(size), weights))[0]


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Gathers the input's gradient, which differentiation would scatter tap by tap."""
    size = len(saved[1])
    planes, weights, gradients = (_padded(array, size) for array in (*saved, gradient))

    def over_group(seen: Array) -> Array:
        if len(seen) > GROUP_CHANNELS:
            return (seen * gradient).sum(0)
        return unfused_on_cpu(functools.reduce(jnp.add, map(jnp.multiply, seen, gradient)))

    def add_row(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        top, taps = row
        opposite = (_shifted(array, size - 1 - top, size)[::-1] for array in (gradients, taps))
        for left, (sent, tap) in enumerate(zip(*opposite, strict=True)):
            total += sent * tap[left][None]
        return total, jnp.stack([over_group(seen) for seen in _shifted(planes, top, size)])

    return lax.scan(add_row, jnp.zeros_like(gradient), (jnp.arange(size), weights))


_with_gradient = jax.custom_vjp(_weighted_sum)
_with_gradient.defvjp(lambda *inputs: (_weighted_sum(*inputs), inputs), _backward)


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
