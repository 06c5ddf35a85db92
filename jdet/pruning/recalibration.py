"""Measuring batch statistics again after surgery."""

from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jdet.models.variables import Variables
from jdet.nn.normalization import MOMENTUM
from jdet.runtime import compile_tuned


def recalibrate(module: nn.Module, variables: Variables, batches: Iterable[jax.Array]) -> Variables:
    """The variables with each running mean and variance set to its average over the batches."""

    def batch_statistics(variables: Variables, images: jax.Array) -> Variables:
        # From zero, one update leaves the batch's own value times 1 - momentum.
        zeroed = {
            **variables,
            "batch_stats": jax.tree.map(jnp.zeros_like, variables["batch_stats"]),
        }
        rngs = {"rrelu": jax.random.key(0)}
        _, updated = module.apply(zeroed, images, True, mutable="batch_stats", rngs=rngs)
        return updated["batch_stats"]

    measure = compile_tuned(batch_statistics)
    samples = [jax.device_get(measure(variables, images)) for images in batches]
    averages = jax.tree.map(lambda *values: np.mean(values, 0) / (1 - MOMENTUM), *samples)
    return {**variables, "batch_stats": averages}
