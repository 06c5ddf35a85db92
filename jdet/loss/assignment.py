"""Which anchors of which cells answer for each labelled box."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jdet.boxes import xyxy_to_xywh
from jdet.options import TrainOptions

# The box's own cell, then its neighbours to the left, above, to the right and below.
_NUDGES = np.array([[0, 0], [-0.5, 0], [0, -0.5], [0.5, 0], [0, 0.5]], np.float32)


class Targets(NamedTuple):
    """A batch's boxes as one flat list, padded to a fixed length with rows that are not `valid`."""

    image: ArrayLike  # (n,) index into the batch
    label: ArrayLike  # (n,)
    xyxy: ArrayLike  # (n, 4) pixels
    valid: ArrayLike  # (n,)


class Positives(NamedTuple):
    """Every pairing of a box, an anchor and a nearby cell, flattened; the real ones are `valid`."""

    place: tuple[Array, Array, Array, Array]  # image, row, column, anchor
    label: Array
    xywh: Array  # In cells, from the corner of that cell.
    valid: Array


def assign(
    targets: Targets,
    anchors_wh: Array,
    stride: int,
    grid: tuple[int, int],
    max_ratio: float = TrainOptions.anchor_ratio,
) -> Positives:
    """Pair boxes with the anchors (in cells) that fit them, in up to three cells of one level."""
    valid = jnp.asarray(targets.valid)
    # Padding becomes a unit box, since one of no size has NaN gradients even where it is masked.
    xywh = jnp.where(valid[:, None], xyxy_to_xywh(jnp.asarray(targets.xyxy)) / stride, 1.0)
    centre, size = xywh[:, :2], xywh[:, 2:]
    extent = jnp.asarray([grid[::-1]], jnp.float32)

    ratio = size[:, None] / anchors_wh[None]
    fits = valid[:, None] & (jnp.maximum(ratio, 1 / ratio).max(-1) < max_ratio)
    from_edges = jnp.concatenate([centre, extent - centre], -1)
    leans = (from_edges % 1 < 0.5) & (from_edges > 1)
    uses_cell = jnp.concatenate([jnp.ones_like(leans[:, :1]), leans], -1)
    cell = jnp.clip(jnp.floor(centre[:, None] + _NUDGES[None]), 0, extent[None] - 1)

    shape = (len(xywh), len(_NUDGES), len(anchors_wh))

    def spread(array: Array) -> Array:
        return jnp.broadcast_to(array, shape + array.shape[3:]).reshape(-1, *array.shape[3:])

    column, row = spread(cell[:, :, None]).astype(jnp.int32).T
    image = spread(jnp.where(valid, targets.image, 0)[:, None, None])
    anchor = spread(jnp.arange(len(anchors_wh))[None, None])
    offset = spread((centre[:, None] - cell)[:, :, None])
    return Positives(
        place=(image, row, column, anchor),
        label=spread(jnp.asarray(targets.label)[:, None, None]),
        xywh=jnp.concatenate([offset, spread(size[:, None, None])], -1),
        valid=spread(uses_cell[:, :, None] & fits[:, None]),
    )
