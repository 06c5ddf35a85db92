"""How far a student's logits are from its teacher's."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jax import Array
from optax import sigmoid_binary_cross_entropy

from jdet.models.config import BOX_FIELDS

_BOX_WEIGHT = 8.0


def distillation_loss(logits: Sequence[Array], taught: Sequence[Array]) -> Array:
    """The divergence for each unit of the teacher's objectness, times the batch size.

    Objectness counts everywhere; boxes and classes as far as the teacher sees an object.
    """
    chex.assert_trees_all_equal_shapes(list(logits), list(taught))
    total, objects = jnp.zeros(()), jnp.ones(())
    for student, teacher in zip(logits, taught, strict=True):
        wanted = jax.nn.sigmoid(teacher)
        divergence = sigmoid_binary_cross_entropy(student, wanted)
        divergence -= sigmoid_binary_cross_entropy(teacher, wanted)
        boxes = jnp.square(jax.nn.sigmoid(student[..., :4]) - wanted[..., :4]).sum(-1)
        at_objects = _BOX_WEIGHT * boxes + divergence[..., BOX_FIELDS:].sum(-1)
        total += (divergence[..., 4] + wanted[..., 4] * at_objects).sum()
        objects += wanted[..., 4].sum()
    return total / objects * len(logits[0])


def distillation_curvature(taught: Sequence[Array]) -> list[Array]:
    """That loss's second derivative in each logit, at the teacher's own, but for a factor."""
    curvatures = []
    for teacher in taught:
        wanted = jax.nn.sigmoid(teacher)
        slope, objectness = wanted * (1 - wanted), wanted[..., 4:BOX_FIELDS]
        boxes = 2 * _BOX_WEIGHT * jnp.square(slope[..., :4]) * objectness
        classes = slope[..., BOX_FIELDS:] * objectness
        curvatures.append(jnp.concatenate([boxes, slope[..., 4:BOX_FIELDS], classes], -1))
    return curvatures
