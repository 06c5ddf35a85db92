"""A model's plain evaluation path as a jaxpr, and the FLOPs in it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jdet.models.variables import Variables, fingerprint
from jdet.nn import PLAIN, executing

_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)


def trace(module: nn.Module, variables: Variables, *inputs: Any) -> Jaxpr:
    """The jaxpr of `module.apply`. Its inputs are the leaves of the variables, then of `inputs`."""
    with executing(PLAIN):
        return jax.make_jaxpr(module.apply)(variables, *inputs).jaxpr


def digest_program(function: Callable[..., Any], *inputs: Any) -> str:
    """A digest of what the function computes: its operations and its constants, not its name."""
    with executing(PLAIN):
        closed = jax.make_jaxpr(function)(*inputs)
    operations = np.frombuffer(" ".join(_operations(closed.jaxpr)).encode(), np.uint8)
    return fingerprint([operations, closed.consts])


def _operations(jaxpr: Jaxpr) -> Iterator[str]:
    made = (result for equation in jaxpr.eqns for result in equation.outvars)
    numbers = {value: n for n, value in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for operand in equation.invars:
            if isinstance(operand, Literal):
                yield str(np.asarray(operand.val))
            else:
                yield f"{numbers[operand]}{shape_of(operand)}"
        settings = jax.tree.leaves(
            [v for v in equation.params.values() if isinstance(v, tuple | int | float)]
        )
        yield from (str(value) for value in settings if isinstance(value, int | float))
        for body in jaxprs_in_params(equation.params):
            yield from _operations(body)


def called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """The body of a nested jit or custom-derivative call; None for any other equation."""
    if equation.primitive.name not in _CALLS:
        return None
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return getattr(body, "jaxpr", body)


def shape_of(variable: Any) -> tuple[int, ...]:
    """The shape of a jaxpr's variable or literal."""
    return variable.aval.shape


def count_flops(jaxpr: Jaxpr) -> int:
    """Two operations for each multiply-add of the convolutions and matrix products."""
    return sum(2 * outputs * summed for outputs, summed in _products(jaxpr))


def count_features(jaxpr: Jaxpr) -> int:
    """How many values the convolutions and matrix products give."""
    return sum(outputs for outputs, _ in _products(jaxpr))


def _products(jaxpr: Jaxpr) -> Iterator[tuple[int, int]]:
    """For each convolution and matrix product, its outputs, and the terms summed into each."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if body := called_jaxpr(equation):
            yield from _products(body)
        elif name in ("conv_general_dilated", "dot_general"):
            kernel = shape_of(equation.invars[1])
            if name == "dot_general":
                summed = math.prod(kernel[axis] for axis in params["dimension_numbers"][0][1])
            else:
                summed = math.prod(kernel) // kernel[params["dimension_numbers"].rhs_spec[0]]
            yield math.prod(shape_of(equation.outvars[0])), summed
