"""YOLOv5's optimiser, from optax parts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from flax.traverse_util import flatten_dict, path_aware_map

from jdet.errors import require
from jdet.models.variables import Variables
from jdet.options import TrainOptions
from jdet.training.schedule import NOMINAL_BATCH, Rates, batches_in_update

Optimizer = Callable[[Rates], optax.GradientTransformation]
"""Builds the transformation for one step's rates. Its state has one structure whatever they are."""

_MAX_GRADIENT_NORM = 10.0
_MUON_MOMENTUM, _MUON_STEP = 0.9, 0.4


def _scale_by_muon(momentum: Any) -> optax.GradientTransformation:
    """Orthogonalised momentum for the kernels of conv blocks, and Adam for the rest."""

    def kind(path: tuple[Any, ...], _: Any) -> str:
        return "muon" if path[-2:] == ("conv", "kernel") else "adam"

    def to_step(update: jax.Array) -> jax.Array:
        """Gives every kernel the same root mean square, so that Adam's rates suit it."""
        return update * _MUON_STEP * math.sqrt(max(math.prod(update.shape[:3]), update.shape[3]))

    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            beta=_MUON_MOMENTUM,
            weight_dimension_numbers=lambda kernels: jax.tree.map(lambda _: matrix, kernels),
        ),
        optax.stateless(lambda updates, _: jax.tree.map(to_step, updates)),
    )
    parts = {"muon": muon, "adam": optax.scale_by_adam(momentum)}
    return optax.partition(parts, lambda params: path_aware_map(kind, params))


_DIRECTIONS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": lambda momentum: optax.trace(momentum, nesterov=True),
    "adam": optax.scale_by_adam,
    "muon": _scale_by_muon,
}


def make_optimizer(
    options: TrainOptions, penalties: Sequence[optax.GradientTransformation] = ()
) -> Optimizer:
    """Clip, add the penalties and the kernels' L2, then Nesterov SGD, Adam or Muon.

    If the options hold an optax transformation, only the penalties are put before it.
    """
    if options.has_own_optimizer:
        return lambda _: optax.chain(*penalties, options.optimizer)
    decay = options.weight_decay * options.batch_size * batches_in_update(options) / NOMINAL_BATCH

    def build(rates: Rates) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
            *penalties,
            optax.add_decayed_weights(decay, _leaves(lambda name: name == "kernel")),
            _DIRECTIONS[options.optimizer](rates.momentum),
            optax.masked(optax.scale(-rates.biases), _leaves(lambda name: name == "bias")),
            optax.masked(optax.scale(-rates.scales), _leaves(lambda name: name == "scale")),
            optax.masked(
                optax.scale(-rates.weights), _leaves(lambda name: name not in ("bias", "scale"))
            ),
        )

    return build


def frozen_mask(variables: Variables, layers: Sequence[str]) -> Any:
    """A tree like the parameters, true in the named layers, such as "backbone/stem"."""
    prefixes = [tuple(layer.strip("/").split("/")) for layer in layers]
    paths = flatten_dict(variables["params"])
    for layer, prefix in zip(layers, prefixes, strict=True):
        require(
            any(path[: len(prefix)] == prefix for path in paths),
            f"cannot freeze {layer!r}: name a layer, such as "
            + " or ".join(dict.fromkeys("/".join(min(paths)[:depth]) for depth in (1, 2))),
        )
    return path_aware_map(
        lambda path, _: any(path[: len(prefix)] == prefix for prefix in prefixes),
        variables["params"],
    )


def _leaves(is_chosen: Callable[[str], bool]) -> Callable[[Any], Any]:
    return lambda params: path_aware_map(lambda path, _: is_chosen(str(path[-1])), params)
