"""The L1 penalty of network slimming (Liu et al., 2017) as an optax transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import path_aware_map


def bn_scales(params: Any) -> Any:
    """A mask that selects γ: each leaf called "scale" in a layer called "bn" or "BatchNorm_*"."""

    def is_scale(path: tuple[Any, ...], _: Any) -> bool:
        layer = path[-2] if len(path) > 1 else ""
        return path[-1] == "scale" and (layer == "bn" or layer.startswith("BatchNorm"))

    return path_aware_map(is_scale, params)


def add_l1_penalty(
    strength: optax.ScalarOrSchedule, mask: Any | Callable[[Any], Any] = bn_scales
) -> optax.GradientTransformation:
    """Add `strength * sign(parameter)` to the gradients of the masked parameters.

    Chain it after clipping and before the optimiser:

        optax.chain(add_l1_penalty(1e-3), optax.adam(1e-3))

    Args:
        strength: λ, or a function from the update count to λ.
        mask: A tree of booleans like the parameters, a function that makes one, or None for all.
    """

    def init(params: Any) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(count=jnp.zeros((), jnp.int32))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("add_l1_penalty needs the parameters: pass them to `update`")
        weight = strength(state.count) if callable(strength) else strength
        updates = jax.tree.map(
            lambda g, p: g + (weight * jnp.sign(p)).astype(g.dtype), updates, params
        )
        return updates, optax.ScaleByScheduleState(count=optax.safe_increment(state.count))

    penalty = optax.GradientTransformation(init, update)
    return penalty if mask is None else optax.masked(penalty, mask)
