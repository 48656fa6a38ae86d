"""Rules for sums, means, pooling and interpolation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_amp.analysis.bounds.bound import (
    UNKNOWN,
    ZERO,
    Bound,
    Floats,
    add,
    between,
    clipped,
    exactly,
    hull,
    image_under,
    multiply,
    plus_or_minus,
    rounded,
    summing_error,
)
from onnx_amp.analysis.bounds.call import BoundRule, Call
from onnx_amp.graph.ops import ops
from onnx_amp.options.choices import Precision

_CUBIC_OVERSHOOT = 2.0  # A cubic kernel may overshoot by this factor along each axis. The usual one has 1.375.


def _total(call: Call, terms: Bound, count: float) -> Bound:
    """Bounds a sum of `count` terms, or of any number of them if `count` is infinite."""
    total = multiply(_mean(call, terms, count), between(0 if math.isinf(count) else count, count))
    return clipped(total, 0) if terms.ends[0] >= 0 else total


def _mean(call: Call, terms: Bound, count: float) -> Bound:
    """Bounds a mean of `count` terms.

    A 16-bit kernel may hold the sum before it divides, and round it after every term.
    """
    error = summing_error(count if call.precision is Precision.FP32 else 16 * count, call.precision)
    call.sums_up_to(terms.peak * (1 + error) * count if terms.peak else 0.0)
    mean = add(terms.box, plus_or_minus(terms.magnitude * error))
    return clipped(mean, 0) if terms.ends[0] >= 0 else mean


def _reduce(call: Call) -> Bound:
    axes = call.reduced_axes()
    x, count = call.operand(0).box.merged(axes), call.elements(axes)
    if call.op in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
        if not axes and call.setting("noop_with_empty_axes", 0):  # Some runtimes then return the operand as it is.
            return UNKNOWN
        x = rounded(image_under(x, np.abs if call.op == "ReduceL1" else np.square, 0), call.precision)
    if call.op == "ReduceMean":
        x = _mean(call, x, count)
    elif call.op in ("ReduceMax", "ReduceMin"):
        if x is UNKNOWN or not call.row_length(axes):  # The extreme of no elements is infinite.
            return UNKNOWN
    else:
        x = _total(call, x, count)
    x = image_under(x, np.sqrt) if call.op == "ReduceL2" else x
    return x if axes is None or call.setting("keepdims", 1) else _squeezed(x, axes)


def _squeezed(x: Bound, axes: Sequence[int]) -> Bound:
    def squeeze(array: Floats, how: Any) -> Floats:
        return array.squeeze(tuple(axis for axis in axes if -axis <= array.ndim))

    return x.rearranged(squeeze)


def _cumulative_sum(call: Call) -> Bound:
    given = call.integers(1)
    axes = [axis] if given and (axis := call.from_last(given[0])) else None
    return hull(_total(call, call.operand(0).box.merged(axes), call.elements(axes)), ZERO)


def _spatial_axes(call: Call) -> list[int] | None:
    """Returns the axes of an image after its channels."""
    shape = call.shape()
    return None if shape is None else list(range(2 - len(shape), 0))


def _max_pool(call: Call) -> Bound:
    """Bounds a maximum over windows. There is no bound if a dilated window may lie wholly in the padding."""
    passes_the_edge = call.is_padded or call.setting("ceil_mode", 0)
    may_see_nothing = passes_the_edge and any(step > 1 for step in call.setting("dilations", ()))
    return UNKNOWN if may_see_nothing else call.operand(0).box.merged(_spatial_axes(call))


def _average_pool(call: Call) -> Bound:
    x = call.operand(0).box.merged(_spatial_axes(call))
    if call.op == "GlobalAveragePool":
        return _mean(call, x, call.elements(_spatial_axes(call)))
    return _mean(call, hull(x, ZERO), math.prod(call.setting("kernel_shape")))


def _resize(call: Call) -> Bound:
    """Bounds a weighted mean of neighbours, in which a cubic kernel has some weights below zero."""
    rank = len(call.shape() or ())
    # Even an axis that keeps its size may be shifted, so no channels are kept apart.
    x = hull(call.operand(0).merged(), exactly(call.setting("extrapolation_value", 0.0)))
    if call.setting("mode", "nearest") == "nearest":
        return x
    if call.setting("mode") == "cubic":
        if not rank or not -1 <= call.setting("cubic_coeff_a", -0.75) <= 0:
            return UNKNOWN
        x = plus_or_minus(x.peak * _CUBIC_OVERSHOOT**rank)
    return _interpolated(call, x)


def _grid_sample(call: Call) -> Bound:
    x = hull(call.operand(0).box.merged(_spatial_axes(call)), ZERO)
    # The grid is turned into positions in pixels, in the node's own type.
    call.sums_up_to((call.operand(1).peak + 1) * max(call.elements([axis]) for axis in _spatial_axes(call) or [-1]))
    return UNKNOWN if "cubic" in call.setting("mode", "") else _interpolated(call, x)


def _interpolated(call: Call, x: Bound) -> Bound:
    return add(x, plus_or_minus(x.magnitude * summing_error(256, call.precision)))


RULES: dict[str, BoundRule] = {
    **dict.fromkeys(ops("AveragePool GlobalAveragePool"), _average_pool),
    **dict.fromkeys(ops("GlobalMaxPool MaxPool"), _max_pool),
    **dict.fromkeys(ops("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"), _reduce),
    **dict.fromkeys(ops("Resize Upsample"), _resize),
    "CumSum": _cumulative_sum,
    "GridSample": _grid_sample,
}
