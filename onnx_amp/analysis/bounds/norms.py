"""Rules for the fused norms and Softmax, whose results are bounded whatever comes in."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_amp.analysis.bounds.bound import (
    LARGEST_SIZE,
    LONGEST_FP16_ROW,
    LONGEST_ROW,
    UNKNOWN,
    ZERO,
    Bound,
    add,
    between,
    clipped,
    error_share,
    exactly,
    image_under,
    in_ball,
    multiply,
    negate,
    plus_or_minus,
    rounded,
    summing_error,
)
from onnx_amp.analysis.bounds.call import BoundRule, Call
from onnx_amp.graph.composite import FIRST_GROUP_NORM_WITH_STASH
from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.ops import ops
from onnx_amp.options.choices import Precision

_KERNEL_ERROR = 1.02  # This factor covers the error of a statistic that a kernel sums in FP32.
_SMALLEST_EPSILON = 1e-30  # FP32 itself loses squares that are not far below this.
_FIRST_SOFTMAX_ON_ONE_AXIS = 13


def _standardised(call: Call, count: float, axis: int | None = None) -> Bound:
    """Bounds `count` elements whose mean square is at most 1.

    If they include whole rows, `axis` is those rows' axis.
    """
    if call.setting("stash_type", FLOAT) != FLOAT or call.setting("epsilon", 1e-5) < _SMALLEST_EPSILON:
        call.is_undefined = True
        return UNKNOWN
    if math.isinf(radius := math.sqrt(count) * _KERNEL_ERROR):
        return UNKNOWN
    return in_ball(axis, 2, radius) if axis else plus_or_minus(radius)


def _affine(call: Call, x: Bound, gain: Bound, bias: Bound) -> Bound:
    scaled = rounded(multiply(x, gain), call.precision)
    call.sums_up_to(max(x.peak, scaled.peak))
    return add(scaled, bias)


def _layer_norm(call: Call) -> Bound:
    axis, gain = call.axis(-1), call.operand(1).box
    count = call.elements(range(axis, 0) if axis else None)
    if axis == -1 and isinstance(width := call.size(1, -1), int) and width > 1:
        count = width
    return _affine(call, _standardised(call, count, -1), gain, call.operand(2, ZERO).box)


def _by_channel(call: Call, index: int) -> Bound:
    """Returns the bound of an operand that has an entry for each channel of an image, laid along the channel axis."""
    shape, vector = call.shape(), call.operand(index).box
    if shape is None or len(call.shape(index) or ()) != 1 or len(shape) < 2 or call.size(index, 0) != shape[1]:
        return vector.merged()
    return vector.along_channels(len(shape) - 2)


def _group_norm(call: Call) -> Bound:
    rank = len(call.shape() or ())
    axes: Sequence[int] | None = range((1 if call.op == "GroupNormalization" else 2) - rank, 0) if rank else None
    count = call.elements(axes) / call.setting("num_groups", 1)
    if call.op == "InstanceNormalization" or _opset(call) < FIRST_GROUP_NORM_WITH_STASH:
        # Nothing says that these keep their statistics in FP32, so the sum of squared deviations must fit.
        call.sums_up_to(count * float(np.square(2 * call.operand(0).peak)) * (1 + summing_error(count, call.precision)))
    return _affine(call, _standardised(call, count), _by_channel(call, 1), _by_channel(call, 2))


def _batch_norm(call: Call) -> Bound:
    """Bounds BatchNormalization. Kernels fold it into one gain and one offset, whose errors do not cancel."""
    x = call.operand(0)
    if call.setting("training_mode", 0) or len(call.node.outputs) > 1:
        return UNKNOWN
    gain, bias, mean, variance = (_by_channel(call, index) for index in range(1, 5))
    variance = rounded(add(variance, exactly(call.setting("epsilon", 1e-5))), call.precision)
    call.is_undefined = variance.ends[0] <= 0
    if x is UNKNOWN or call.is_undefined:
        return UNKNOWN
    gain = rounded(multiply(gain, image_under(variance, lambda v: v**-0.5)), call.precision)
    shift = multiply(mean, gain)
    error = plus_or_minus((shift.magnitude + bias.magnitude) * 2 * error_share(call.precision))
    call.sums_up_to(max(gain.peak, shift.peak + bias.peak, x.peak + mean.peak))
    return _affine(call, x, gain, add(add(bias, negate(shift)), error))


def _opset(call: Call) -> int:
    return call.known.flow.model.opset_imports[""]


def _softmax_axes(call: Call) -> list[int] | None:
    """Returns the axes of a Softmax's row. In older opsets, those are the axis that is named and all after it."""
    if _opset(call) >= _FIRST_SOFTMAX_ON_ONE_AXIS:
        return [axis] if (axis := call.axis(-1)) else None
    return list(range(axis, 0)) if (axis := call.axis(1)) else None


def _softmax_row(call: Call) -> float:
    """Returns the most elements in a Softmax's row, and notes how large their sum may be."""
    count = call.row_length(_softmax_axes(call), LONGEST_FP16_ROW if call.precision is Precision.FP16 else LONGEST_ROW)
    call.sums_up_to(count * _KERNEL_ERROR)  # Each exponential adds at most 1.
    return count


def _softmax(call: Call) -> Bound:
    axis = call.axis(-1) if _opset(call) >= _FIRST_SOFTMAX_ON_ONE_AXIS else -1
    total = _KERNEL_ERROR + summing_error(_softmax_row(call), Precision.FP32)
    return clipped(in_ball(axis, 1, total), 0, _KERNEL_ERROR) if axis else between(0, _KERNEL_ERROR)


def _log_softmax(call: Call) -> Bound:
    if call.precision is Precision.FP16:
        _softmax_row(call)
    low, high = call.operand(0).ends
    return between(_KERNEL_ERROR * (low - high - math.log(LARGEST_SIZE)), _KERNEL_ERROR - 1)


RULES: dict[str, BoundRule] = {
    **dict.fromkeys(ops("GroupNormalization InstanceNormalization"), _group_norm),
    **dict.fromkeys(ops("LayerNormalization RMSNormalization SimplifiedLayerNormalization"), _layer_norm),
    "BatchNormalization": _batch_norm,
    "LogSoftmax": _log_softmax,
    "Softmax": _softmax,
}
