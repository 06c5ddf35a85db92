"""Measuring batch statistics again, after surgery or while γ is collapsing."""

import functools
from collections.abc import Callable, Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jdet.data.placement import place_beside
from jdet.models.variables import RANDOM_STREAMS, Variables
from jdet.nn.normalization import MOMENTUM
from jdet.runtime import compile_tuned

CALIBRATION_IMAGES = 128


def recalibrate(module: nn.Module, variables: Variables, batches: Iterable[jax.Array]) -> Variables:
    """The variables with each running mean and variance set to its average over the batches."""
    measure, on_devices, pending = _compiled_statistics(), None, []
    for images in batches:
        if on_devices is None:
            on_devices = place_beside(variables, images)
        pending.append(measure(module, on_devices, images))
    samples = jax.device_get(pending)
    averages = jax.tree.map(lambda *values: np.mean(values, 0) / (1 - MOMENTUM), *samples)
    return {**variables, "batch_stats": averages}


def _batch_statistics(module: nn.Module, variables: Variables, images: jax.Array) -> Variables:
    # From zero, one update leaves the batch's own value times 1 - momentum.
    zeroed = {**variables, "batch_stats": jax.tree.map(jnp.zeros_like, variables["batch_stats"])}
    rngs = dict.fromkeys(RANDOM_STREAMS, jax.random.key(0, impl="rbg"))
    _, updated = module.apply(zeroed, images, True, mutable="batch_stats", rngs=rngs)
    return updated["batch_stats"]


@functools.cache
def _compiled_statistics() -> Callable[..., Variables]:
    return compile_tuned(_batch_statistics, static_argnums=0)
