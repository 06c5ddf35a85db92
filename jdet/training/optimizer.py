"""YOLOv5's optimiser, from optax parts."""

from collections.abc import Callable, Sequence
from typing import Any

import optax
from flax.traverse_util import path_aware_map

from jdet.options import TrainOptions
from jdet.training.schedule import NOMINAL_BATCH, Rates, batches_in_update

Optimizer = Callable[[Rates], optax.GradientTransformation]
"""Builds the transformation for one step's rates. Its state has one structure whatever they are."""

_MAX_GRADIENT_NORM = 10.0


def make_optimizer(
    options: TrainOptions, penalties: Sequence[optax.GradientTransformation] = ()
) -> Optimizer:
    """Clip, add the penalties and the kernels' L2, then Nesterov SGD or Adam."""
    decay = options.weight_decay * options.batch_size * batches_in_update(options) / NOMINAL_BATCH

    def build(rates: Rates) -> optax.GradientTransformation:
        momentum: Any = rates.momentum
        is_adam = options.optimizer == "adam"
        return optax.chain(
            optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
            *penalties,
            optax.add_decayed_weights(decay, _leaves(lambda name: name == "kernel")),
            optax.scale_by_adam(momentum) if is_adam else optax.trace(momentum, nesterov=True),
            optax.masked(optax.scale(-rates.biases), _leaves(lambda name: name == "bias")),
            optax.masked(optax.scale(-rates.scales), _leaves(lambda name: name == "scale")),
            optax.masked(
                optax.scale(-rates.weights), _leaves(lambda name: name not in ("bias", "scale"))
            ),
        )

    return build


def _leaves(is_chosen: Callable[[str], bool]) -> Callable[[Any], Any]:
    return lambda params: path_aware_map(lambda path, _: is_chosen(str(path[-1])), params)
