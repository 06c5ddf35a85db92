"""How each primitive passes channel labels from its inputs to its output."""

import math
from collections.abc import Callable

import numpy as np
from jax.extend.core import JaxprEqn

from jdet.tracing.labels import Axes, Labels
from jdet.tracing.trace import shape_of

Rule = Callable[[Labels, JaxprEqn, list[Axes]], Axes]

_ELEMENTWISE = """
    abs add add_any and clamp convert_element_type copy cos div eq erf erfc exp exp2 expm1 ge gt
    integer_pow is_finite le log log1p logistic lt max min mul name ne neg not or pow rsqrt select_n
    sign sin sqrt square stop_gradient sub tanh
""".split()  # noqa: SIM905


def fixed_axes(labels: Labels, shape: tuple[int, ...], reason: str) -> Axes:
    """Labels for an array of which no axis may be cut."""
    return [labels.fresh(length, reason) for length in shape]


def _carry(labels: Labels, equation: JaxprEqn, source: Axes, kept: dict[int, int]) -> Axes:
    """Output axis i is input axis `kept[i]`. Every other axis, on either side, is frozen."""
    reason = f"`{equation.primitive.name}` changes their axis"
    labels.freeze([axis for index, axis in enumerate(source) if index not in kept.values()], reason)
    return [
        source[kept[index]] if index in kept else labels.fresh(length, reason)
        for index, length in enumerate(shape_of(equation.outvars[0]))
    ]


def _elementwise(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    output = []
    for index, length in enumerate(shape_of(equation.outvars[0])):
        axes = [axis for operand in inputs if operand and (axis := operand[index]) is not None]
        output.append(labels.join(axis for axis in axes if len(axis) == length))
    return output


def _convolution(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    (x, kernel), layout = inputs, equation.params["dimension_numbers"]
    if equation.params["feature_group_count"] != 1 or equation.params["batch_group_count"] != 1:
        labels.freeze([*x, *kernel], "a grouped convolution reads or writes them")
    else:
        labels.join([x[layout.lhs_spec[1]], kernel[layout.rhs_spec[1]]])
    spatial = [x[i] for i in layout.lhs_spec[2:]] + [kernel[i] for i in layout.rhs_spec[2:]]
    labels.freeze(spatial, "a convolution slides along them")
    output = fixed_axes(labels, shape_of(equation.outvars[0]), "a convolution slides along them")
    output[layout.out_spec[0]] = x[layout.lhs_spec[0]]
    output[layout.out_spec[1]] = kernel[layout.rhs_spec[0]]
    return output


def _matrix_product(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    (left, right), (summed, batch) = inputs, equation.params["dimension_numbers"]
    for i, j in zip(*summed, strict=True):
        labels.join([left[i], right[j]])
    output = [labels.join([left[i], right[j]]) for i, j in zip(*batch, strict=True)]
    for side, operand in enumerate(inputs):
        output += [a for i, a in enumerate(operand) if i not in (*summed[side], *batch[side])]
    return output


def _concatenate(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    along = equation.params["dimension"]
    parts = [
        labels.fresh(shape_of(variable)[along], "they are constants")
        if (axis := operand[along]) is None
        else axis
        for operand, variable in zip(inputs, equation.invars, strict=True)
    ]
    return [
        np.concatenate(parts) if index == along else labels.join(axes)
        for index, axes in enumerate(zip(*inputs, strict=True))
    ]


def _broadcast(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    shape = shape_of(equation.outvars[0])
    output: Axes = [None] * len(shape)
    for axis, index in zip(inputs[0], equation.params["broadcast_dimensions"], strict=True):
        if axis is not None and len(axis) == shape[index]:
            output[index] = axis
    return output


def _reshape(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    """An axis survives if its length, and the number of elements before it, stay the same."""
    old, new = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    order = equation.params.get("dimensions") or range(len(old))
    places = {(math.prod(old[j] for j in order[:n]), old[i]): i for n, i in enumerate(order)}
    keys = {(math.prod(new[:index]), length): index for index, length in enumerate(new)}
    kept = {index: places[key] for key, index in keys.items() if key in places}
    output = _carry(labels, equation, inputs[0], kept)
    # A new axis of length one is there to be broadcast.
    return [None if new[i] == 1 and i not in kept else axis for i, axis in enumerate(output)]


def _transpose(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    return [inputs[0][index] for index in equation.params["permutation"]]


def _reduce(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    gone = equation.params["dimensions" if equation.primitive.name == "squeeze" else "axes"]
    remaining = [index for index in range(len(inputs[0])) if index not in gone]
    return _carry(labels, equation, inputs[0], dict(enumerate(remaining)))


def _pool(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    params = equation.params
    windows = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    kept = {index: index for index, window in enumerate(windows) if window == (1, 1, (0, 0))}
    return _carry(labels, equation, inputs[0], kept)


def _slice(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    lengths = zip(shape_of(equation.invars[0]), shape_of(equation.outvars[0]), strict=True)
    kept = {index: index for index, (old, new) in enumerate(lengths) if old == new}
    return _carry(labels, equation, inputs[0], kept)


def _pad(labels: Labels, equation: JaxprEqn, inputs: list[Axes]) -> Axes:
    kept = {i: i for i, widths in enumerate(equation.params["padding_config"]) if not any(widths)}
    return _carry(labels, equation, inputs[0], kept)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_sum", "squeeze"], _reduce),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _pool),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _matrix_product,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": _transpose,
}
