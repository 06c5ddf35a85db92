"""Batch normalisation joined to its activation, in float32 whatever the feature maps' type."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdet.nn.execution import current_execution
from jdet.runtime import unfused_on_cpu

EPSILON = 1e-3
MOMENTUM = 0.97
_PIXELS = (0, 1, 2)

Activation = Callable[[Array], Array]


def normalize(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, activation: Activation
) -> Array:
    """Normalise NHWC `x` by the given statistics, then activate."""
    gain = scale * lax.rsqrt(variance + EPSILON)
    shift = bias - mean * gain
    return activation(x.astype(jnp.float32) * per_channel(gain) + per_channel(shift)).astype(
        x.dtype
    )


def normalize_batch(
    x: Array, scale: Array, bias: Array, activation: Activation
) -> tuple[Array, Array, Array]:
    """Normalise by the batch's own statistics; return the output, mean and biased variance."""
    if current_execution().tuned:
        return _fused(x, scale, bias, activation)
    wide = x.astype(jnp.float32)
    mean, variance = wide.mean(_PIXELS), wide.var(_PIXELS)
    return normalize(x, scale, bias, mean, variance, activation), mean, variance


def per_channel(vector: Array) -> Array:
    """A vector of channels, shaped to broadcast over NHWC."""
    return vector[None, None, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _fused(
    x: Array, scale: Array, bias: Array, activation: Activation
) -> tuple[Array, Array, Array]:
    """`normalize_batch` with a derivative that keeps no feature map but `x`."""
    wide = x.astype(jnp.float32)
    mean = wide.mean(_PIXELS)
    variance = jnp.maximum(jnp.square(wide).mean(_PIXELS) - jnp.square(mean), 0)
    return normalize(x, scale, bias, mean, variance, activation), mean, variance


def _fused_forward(
    x: Array, scale: Array, bias: Array, activation: Activation
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    output, mean, variance = _fused(x, scale, bias, activation)
    return (output, mean, variance), (x, scale, bias, mean, variance)


def _fused_backward(
    activation: Activation, saved: tuple[Array, ...], gradients: tuple[Array, ...]
) -> tuple[Array, Array, Array]:
    x, scale, bias, mean, variance = saved
    gradient = unfused_on_cpu(gradients[0])  # The statistics only feed running averages.
    inverse_deviation = lax.rsqrt(variance + EPSILON)
    standard = (x.astype(jnp.float32) - per_channel(mean)) * per_channel(inverse_deviation)
    normalized = standard * per_channel(scale) + per_channel(bias)
    _, inner = jax.jvp(activation, (normalized,), (gradient.astype(jnp.float32),))
    bias_gradient, scale_gradient = inner.sum(_PIXELS), (inner * standard).sum(_PIXELS)
    count = x.size // x.shape[-1]
    centred = inner - (per_channel(bias_gradient) + standard * per_channel(scale_gradient)) / count
    x_gradient = centred * per_channel(scale * inverse_deviation)
    return x_gradient.astype(x.dtype), scale_gradient, bias_gradient


_fused.defvjp(_fused_forward, _fused_backward)
