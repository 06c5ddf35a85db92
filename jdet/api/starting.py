"""The model that training starts from: a preset, somebody's weights, or both."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jdet.console import say
from jdet.errors import require
from jdet.inference import Detector
from jdet.models import ModelConfig, preset
from jdet.models.transfer import transfer
from jdet.models.variables import Variables, initialize, initialize_head

DEFAULT_MODEL = "yolov5s"


def starting_config(
    model: str | ModelConfig | None, weights: Detector | None, activation: str | None, classes: int
) -> ModelConfig:
    """The architecture to train. What is not stated comes from the weights."""
    if model is None:
        model = weights.config if weights else DEFAULT_MODEL
    config = preset(model) if isinstance(model, str) else model
    if weights and isinstance(model, str):
        config = dataclasses.replace(config, activation=weights.config.activation)
        if config.levels == weights.config.levels:  # The head's rows are relative to its anchors.
            config = dataclasses.replace(config, anchors=weights.config.anchors)
    activation = config.activation if activation is None else activation
    return dataclasses.replace(config, classes=classes, activation=activation)


def starting_variables(
    config: ModelConfig, names: Sequence[str], weights: Detector | None, seed: int
) -> Variables:
    """Fresh variables, filled with whatever of the weights fits. Says what was carried over."""
    if weights is None:
        say("No weights were given, so training starts from scratch.")
        return initialize(config, seed)
    old = weights.variables
    if _body(config) == _body(weights.config):  # Keep the widths, which may be pruned ones.
        widths = [
            np.shape(old["params"]["head"][f"p{level}"]["kernel"])[2] for level in config.levels
        ]
        fresh: Variables = {
            **old,
            "params": {**old["params"], "head": initialize_head(config, widths, seed)},
        }
    else:
        fresh = initialize(config, seed)
    result = transfer(old, weights.names, fresh, names)
    require(
        result.carried, "no block of the weights fits the model: leave --model out to use theirs"
    )
    say(f"Weights: {result}.")
    return result.variables


def _body(config: ModelConfig) -> dict[str, object]:
    """What decides the layers before the head."""
    return dataclasses.asdict(config) | dict.fromkeys(("classes", "activation", "anchors"))
