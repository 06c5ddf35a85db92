"""How much an error in each of a detector's logits matters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jdet.models.config import BOX_FIELDS

_BOX_WEIGHT = 8.0


def logit_curvature(logits: Sequence[Array]) -> list[Array]:
    """In each logit, the second derivative of a loss that is least at these logits.

    That loss is the cross-entropy of objectness everywhere and, weighted by objectness, that of the
    classes and the squared error of the box's sigmoids. So it needs no labels.
    """
    curvatures = []
    for level in logits:
        probability = jax.nn.sigmoid(level)
        slope, objectness = probability * (1 - probability), probability[..., 4:BOX_FIELDS]
        boxes = 2 * _BOX_WEIGHT * jnp.square(slope[..., :4]) * objectness
        classes = slope[..., BOX_FIELDS:] * objectness
        curvatures.append(jnp.concatenate([boxes, slope[..., 4:BOX_FIELDS], classes], -1))
    return curvatures
