"""Variables rearranged for inference. The unchanged network runs them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jdet.inference.int8 import InputRange, quantize_block
from jdet.models.variables import LeafPath, Variables
from jdet.nn.normalization import EPSILON


def fold(
    variables: Variables, dtype: str, ranges: Mapping[LeafPath, InputRange] | None = None
) -> Variables:
    """Multiply each conv block's normalisation into its kernel, which becomes `dtype`.

    Args:
        ranges: The blocks to run in int8, with what `calibrate` saw of their inputs.
    """

    def visit(path: LeafPath, params: Any, statistics: Any) -> Any:
        if not isinstance(params, Mapping):
            return params
        if "bn" not in statistics:
            return {
                name: visit((*path, name), child, statistics.get(name, {}))
                for name, child in params.items()
            }
        gain = np.asarray(params["bn"]["scale"]) / np.sqrt(statistics["bn"]["var"] + EPSILON)
        kernel = np.asarray(params["conv"]["kernel"]) * gain
        shift = np.asarray(params["bn"]["bias"]) - np.asarray(statistics["bn"]["mean"]) * gain
        if ranges and path in ranges:
            return quantize_block(kernel, shift, ranges[path])
        return {"conv": {"kernel": kernel.astype(jnp.dtype(dtype))}, "bn": {"shift": shift}}

    return {"params": visit((), variables["params"], variables["batch_stats"])}
