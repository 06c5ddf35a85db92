"""Max-pooling and upsampling of NHWC feature maps."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jdet.nn.execution import current_execution


def max_pool(x: Array, size: int) -> Array:
    """The maximum over each `size`×`size` window, at stride 1."""
    windows = [(size, 1), (1, size)] if current_execution().tuned else [(size, size)]
    for window in windows:
        x = nn.max_pool(x, window, padding="SAME")
    return x


def upsample(x: Array) -> Array:
    """Double the height and width by repeating pixels."""
    batch, height, width, channels = x.shape
    repeated = jnp.broadcast_to(x[:, :, None, :, None], (batch, height, 2, width, 2, channels))
    return repeated.reshape(batch, 2 * height, 2 * width, channels)
