"""Non-maximum suppression on the device, in blocks of the surest candidates."""

import dataclasses
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jdet.boxes import pairwise_iou, xywh_to_xyxy
from jdet.models.config import BOX_FIELDS
from jdet.options import require_within

_BLOCK = 256
_MAX_CANDIDATES = 30_000


@dataclasses.dataclass(frozen=True)
class Suppression:
    """The settings of NMS. Boxes suppress only boxes of their own class.

    Attributes:
        confidence: A candidate's objectness times class probability must be above this.
        iou: A box that overlaps a surer, kept one by more than this is dropped.
        every_class: Make a candidate of each class of a box, not only of its likeliest.
    """

    confidence: float = 0.25
    iou: float = 0.45
    max_detections: int = 1000
    every_class: bool = False

    def __post_init__(self) -> None:
        require_within(self, 0, 1, "confidence", "iou")
        require_within(self, 1, _MAX_CANDIDATES, "max_detections")


class Kept(NamedTuple):
    """Detections, surest first, padded with scores of 0."""

    xyxy: Array
    scores: Array
    labels: Array


class Candidates(NamedTuple):
    """A batch's boxes, with a score for each class, or for just one class of each box."""

    xywh: Array  # (images, boxes, 4)
    scores: Array  # (images, boxes, classes or 1)
    labels: Array | None = None  # (images, boxes, 1): that one class


class _Search(NamedTuple):
    remaining: Array  # (boxes, classes): the scores not yet looked at
    best: Array  # (boxes,): their maximum
    kept: Kept
    filled: Array


def suppress(decoded: Array, settings: Suppression) -> Kept:
    """Greedy NMS of `decode`'s output, exact over each image's 30,000 surest candidates."""
    chex.assert_rank(decoded, 3)
    scores = decoded[..., 4:BOX_FIELDS] * decoded[..., BOX_FIELDS:]
    candidates = Candidates(decoded[..., :4], scores)
    if not settings.every_class:
        likeliest = scores.argmax(-1, keepdims=True)
        candidates = Candidates(candidates.xywh, scores.max(-1, keepdims=True), likeliest)
    return suppress_candidates(candidates, settings)


def suppress_candidates(candidates: Candidates, settings: Suppression) -> Kept:
    """`suppress`, for boxes that are already scored."""
    scores = jnp.where(candidates.scores > settings.confidence, candidates.scores, 0)
    shape = (len(scores), settings.max_detections)
    nothing = Kept(jnp.zeros((*shape, 4)), jnp.zeros(shape), jnp.zeros(shape, jnp.int32))
    start = _Search(scores, scores.max(-1), nothing, jnp.zeros(len(scores), jnp.int32))

    def take_block(state: tuple[Array, _Search]) -> tuple[Array, _Search]:
        seen, search = state
        take = jax.vmap(functools.partial(_take_block, settings, seen == 0))
        return seen + _BLOCK, take(candidates, search)

    def is_unfinished(state: tuple[Array, _Search]) -> Array:
        seen, search = state
        wants_more = (search.best.max(-1) > 0) & (search.filled < settings.max_detections)
        return wants_more.any() & (seen < _MAX_CANDIDATES)

    # The loop is outside the vmap: for a finished image another block changes nothing.
    _, search = lax.while_loop(is_unfinished, take_block, (jnp.int32(0), start))
    return search.kept


def _take_block(
    settings: Suppression, is_first: Array, candidates: Candidates, search: _Search
) -> _Search:
    """Move one image's surest remaining candidates to its kept list, or drop them."""
    # The best n scores lie in the n boxes with the best maxima, so nothing large is sorted.
    boxes, classes = search.remaining.shape
    size = min(_BLOCK, boxes)
    _, rows = lax.top_k(search.best, size)
    rows_scores = search.remaining[rows].ravel()
    scores, places = lax.top_k(rows_scores, size)
    left = rows_scores.at[places].set(0).reshape(size, classes)
    box = rows[places // classes]
    labels = places % classes if candidates.labels is None else candidates.labels[box, 0]
    block = Kept(xywh_to_xyxy(candidates.xywh[box]), scores, labels)

    def clashes(surer: Kept) -> Array:
        same_class = surer.labels[:, None] == block.labels[None]
        return same_class & (pairwise_iou(surer.xyxy, block.xyxy) > settings.iou)

    eligible = lax.cond(
        is_first, lambda: scores > 0, lambda: (scores > 0) & ~clashes(search.kept).any(0)
    )
    beats = jnp.triu(clashes(block), 1)
    # Each pass settles at least the surest unsettled box, and a few passes usually settle all.
    keep, _ = lax.while_loop(
        lambda state: (state[0] != state[1]).any(),
        lambda state: (eligible & ~(beats & state[0][:, None]).any(0), state[0]),
        (eligible, jnp.zeros_like(eligible)),
    )
    slots = jnp.where(keep, search.filled + keep.cumsum() - 1, settings.max_detections)
    return _Search(
        search.remaining.at[rows].set(left),
        search.best.at[rows].set(left.max(-1)),
        jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), search.kept, block),
        search.filled + keep.sum(),
    )
