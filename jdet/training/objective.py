"""What training minimises: the detection loss, and any terms that are added to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jdet.data.placement import DIVIDED, WHOLE, batch_mesh, place
from jdet.inference import Detector
from jdet.loss import Gains, Targets, detection_loss, distillation_loss
from jdet.nn import Execution, executing
from jdet.options import TrainOptions
from jdet.runtime import compile_tuned, resolve_precision
from jdet.training.step import Loss

ExtraLoss = Callable[[Sequence[Array], Targets], Array]
"""From a batch's logits and targets to a scalar: a mean over the batch, like the other terms."""


class Objective(NamedTuple):
    """A loss, and the function from a batch's images and targets to the loss's second argument."""

    loss: Loss
    prepare: Callable[[Array, Targets], Any] = lambda images, targets: targets


def make_loss(
    detector: Detector, options: TrainOptions | None = None, extra_loss: ExtraLoss | None = None
) -> Loss:
    """The detection loss with its gains scaled to the detector's levels, classes and image size."""
    options = options or TrainOptions()
    gains = Gains(
        options.box_gain,
        options.objectness_gain,
        options.class_gain,
        options.objectness_positive_weight,
        options.class_positive_weight,
        options.focal_gamma,
        options.anchor_ratio,
    ).scaled(detector.config, detector.image_size)

    def loss(logits: Sequence[Array], targets: Targets) -> tuple[Array, Array]:
        total, terms = detection_loss(logits, targets, detector.config, gains)
        return total + (extra_loss(logits, targets) * len(logits[0]) if extra_loss else 0), terms

    return loss


def with_teacher(loss: Loss, teacher: Detector, gain: float, options: TrainOptions) -> Objective:
    """The loss plus distillation. The teacher sees each batch in a program of its own."""
    mesh, dtype = batch_mesh(options.batch_size), resolve_precision(options.precision)
    variables = place(teacher.folded(dtype), mesh, WHOLE)
    specs: Any = {"in_specs": (WHOLE, DIVIDED), "out_specs": DIVIDED, "check_vma": False}
    teach = compile_tuned(jax.shard_map(teacher.network.apply, mesh=mesh, **specs))

    def prepare(images: Array, targets: Targets) -> tuple[Targets, Any]:
        with executing(Execution(dtype=dtype)):
            return targets, teach(variables, images)

    def guided(logits: Sequence[Array], prepared: Any) -> tuple[Array, Array]:
        targets, taught = prepared
        total, terms = loss(logits, targets)
        return total + gain * distillation_loss(logits, taught), terms

    return Objective(guided, prepare)
