"""How far a student's logits and features are from its teacher's."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jax import Array
from optax import sigmoid_binary_cross_entropy

from jdet.models.config import BOX_FIELDS

_BOX_WEIGHT = 8.0
_RIDGE = 1e-3


def logit_divergence(logits: Sequence[Array], taught: Sequence[Array]) -> Array:
    """Summed over the logits. Boxes and classes count as far as the teacher sees an object."""
    chex.assert_trees_all_equal_shapes(list(logits), list(taught))
    total = jnp.zeros(())
    for student, teacher in zip(logits, taught, strict=True):
        wanted = jax.nn.sigmoid(teacher)
        divergence = sigmoid_binary_cross_entropy(student, wanted)
        divergence -= sigmoid_binary_cross_entropy(teacher, wanted)
        boxes = jnp.square(jax.nn.sigmoid(student[..., :4]) - wanted[..., :4]).sum(-1)
        at_objects = _BOX_WEIGHT * boxes + divergence[..., BOX_FIELDS:].sum(-1)
        total += (divergence[..., 4] + wanted[..., 4] * at_objects).sum()
    return total


def logit_curvature(taught: Sequence[Array]) -> list[Array]:
    """The second derivative of `logit_divergence` in each logit, at the teacher's own."""
    curvatures = []
    for level in taught:
        probability = jax.nn.sigmoid(level)
        slope, objectness = probability * (1 - probability), probability[..., 4:BOX_FIELDS]
        boxes = 2 * _BOX_WEIGHT * jnp.square(slope[..., :4]) * objectness
        classes = slope[..., BOX_FIELDS:] * objectness
        curvatures.append(jnp.concatenate([boxes, slope[..., 4:BOX_FIELDS], classes], -1))
    return curvatures


def unexplained_variance(features: Array, taught: Array) -> Array:
    """The share of the teacher's features that no linear map of the student's can give.

    The map is solved for on each batch, so the two may have any widths, and nothing is stored.
    """
    chex.assert_equal_shape_prefix([features, taught], features.ndim - 1)
    rows = (array.reshape(-1, array.shape[-1]).astype(jnp.float32) for array in (features, taught))
    inputs, targets = (array - array.mean(0, keepdims=True) for array in rows)
    gram, cross = jnp.matmul(inputs.T, inputs, precision="highest"), inputs.T @ targets
    gram += jnp.diag(_RIDGE * (jnp.diag(gram) + 0.1))
    # At the best map, its own change adds nothing to the gradient.
    best = jax.scipy.linalg.solve(*jax.lax.stop_gradient((gram, cross)), assume_a="pos")
    return 1 - (best * (2 * cross - gram @ best)).sum() / (jnp.square(targets).sum() + 1e-6)
