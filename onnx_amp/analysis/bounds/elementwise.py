"""Rules for arithmetic, activations and casts."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.bounds.bound import (
    FRACTION,
    LARGEST_SIZE,
    UNKNOWN,
    ZERO,
    Bound,
    Floats,
    add,
    between,
    clipped,
    error_share,
    exactly,
    hull,
    image_under,
    multiply,
    negate,
    plus_or_minus,
    summing_error,
)
from onnx_amp.analysis.bounds.call import BoundRule, Call
from onnx_amp.analysis.bounds.lengths import normalised_bound
from onnx_amp.analysis.sizes import at_most
from onnx_amp.graph.constants import fill_of
from onnx_amp.graph.dtypes import LOW_DTYPES, is_float, tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, ops
from onnx_amp.graph.walk import copied_from
from onnx_amp.options.choices import Precision

_DEEPEST_DIP = -0.38  # No x * gate(x) goes below this. HardSwish goes furthest, to -0.375.
_FP32_APPROXIMATION = 1e-5  # An FP32 kernel for Tanh or the like may be this far off.
_NOT_NEGATIVE = replace(between(0, math.inf), is_rounded=True)


def _add(call: Call) -> Bound:
    first = call.broadcast(0)
    return first if first is UNKNOWN else add(first, call.broadcast(1))


def _sum(call: Call) -> Bound:
    terms = [term.box for term in call.operands()]
    magnitude = reduce(np.add, (term.magnitude for term in terms))
    error = magnitude * summing_error(16 * len(terms), call.precision)
    call.sums_up_to(float(np.max(magnitude + error)))
    total = add(reduce(add, terms), plus_or_minus(error))
    total = clipped(total, 0) if all(term.ends[0] >= 0 for term in terms) else total
    return multiply(total, exactly(1 / len(terms))) if call.op == "Mean" else total


def _mul(call: Call) -> Bound:
    if call.value(0) is call.value(1):
        return image_under(call.operand(0), np.square, 0)
    return normalised_bound(call) or multiply(*call.operands())


def _div(call: Call) -> Bound:
    inverse = _inverse(call, call.operand(1))
    return normalised_bound(call) or multiply(call.broadcast(0), inverse)


def _inverse(call: Call, bound: Bound) -> Bound:
    """Returns the bound of 1 / x, and notes whether x may be zero."""
    holds_zero = (bound.low <= 0) & (bound.high >= 0)
    call.is_undefined |= bool(holds_zero.any())
    return between(np.where(holds_zero, -np.inf, 1 / bound.high), np.where(holds_zero, np.inf, 1 / bound.low))


def _pow(call: Call) -> Bound:
    base, (least, most) = call.operand(0), call.known.of(call.value(1)).ends
    if least == most and least.is_integer() and abs(least) <= 256:  # Every type holds such an exponent exactly.
        powers = image_under(base, lambda x: x ** abs(least), 0)
        result = powers if least >= 0 else _inverse(call, powers)
    else:
        least, most = call.operand(1).ends
        call.is_undefined = base.ends[0] < 0 or (base.ends[0] == 0 and least < 0)
        if call.is_undefined:
            return UNKNOWN
        result = hull(image_under(base, lambda x: x**least), image_under(base, lambda x: x**most))
    call.is_undefined |= base.peak < math.inf and result.peak > Precision.FP32.largest
    return _with_exp_error(call, result)


def _exp(call: Call) -> Bound:
    result = _with_exp_error(call, image_under(call.operand(0), np.exp))
    call.is_undefined = result.peak > Precision.FP32.largest
    return result


def _arc(call: Call) -> Bound:
    call.is_undefined = call.operand(0).peak > 1
    return add(plus_or_minus(math.pi), _approximation_error(call))


def _with_exp_error(call: Call, bound: Bound) -> Bound:
    """Widens a bound by a relative error, since a kernel's exponential errs in proportion to its exponent."""
    share = 16 * error_share(call.precision)
    return multiply(bound, between(1 - share, 1 + share))


def _sqrt(call: Call) -> Bound:
    call.is_undefined = call.operand(0).ends[0] < 0
    return image_under(call.operand(0), lambda x: np.sqrt(np.maximum(x, 0)))


def _log(call: Call) -> Bound:
    call.is_undefined = call.operand(0).ends[0] <= 0
    return add(image_under(call.operand(0), lambda x: np.log(np.maximum(x, 0))), _approximation_error(call))


def _approximation_error(call: Call) -> Bound:
    """Returns the bound of the absolute error in a function that kernels approximate."""
    return plus_or_minus(max(error_share(call.precision), _FP32_APPROXIMATION))


def _rising(function: Callable[[Floats], Floats]) -> BoundRule:
    """Returns the rule for a rising function that kernels approximate."""
    return lambda call: add(image_under(call.operand(0), function), _approximation_error(call))


def _softplus(call: Call) -> Bound:
    """Bounds Softplus. A kernel may compute log(1 + exp(x)) as it is written, so the exponential must fit too."""
    call.sums_up_to(1 + _with_exp_error(call, image_under(call.operand(0), np.exp)).peak)
    return add(image_under(call.operand(0), lambda x: np.logaddexp(x, 0)), _approximation_error(call))


def _erf(call: Call) -> Bound:
    """Bounds erf, which NumPy lacks, by tanh(x) and tanh(2x). It always lies between the two."""
    both = hull(image_under(call.operand(0), np.tanh), image_under(call.operand(0), lambda x: np.tanh(2 * x)))
    return add(both, _approximation_error(call))


def _gated(call: Call) -> Bound:
    """Bounds x * gate(x). A gate's error is multiplied by x, however far below zero that is."""
    x, error = call.operand(0), _approximation_error(call).peak
    if call.setting("alpha", 1.0) != 1:
        return multiply(x.box, between(-error, 1 + error))
    exact = between(np.where(x.low < 0, _DEEPEST_DIP, 0), np.maximum(x.high, 0))
    return add(exact, plus_or_minus(x.magnitude * error))


def _leaky(call: Call) -> Bound:
    x = call.operand(0)
    slope = call.operand(1).box if call.op == "PRelu" else exactly(call.setting("alpha", 0.01))
    return _with_exp_error(call, add(_larger(x, ZERO), multiply(_smaller(x, ZERO), slope)))


def _exponential_unit(call: Call) -> Bound:
    alpha = call.setting("alpha", 1.6733 if call.op == "Selu" else 1.0)
    gamma = call.setting("gamma", 1.0508 if call.op == "Selu" else 1.0)
    if alpha <= 0 or gamma <= 0:
        return UNKNOWN
    highest = gamma * np.maximum(call.operand(0).high, 0) + _approximation_error(call).peak
    return _with_exp_error(call, between(-alpha * gamma, highest))


def _picked(choose: np.ufunc, first: Bound, second: Bound) -> Bound:
    """Returns the bound of the elementwise maximum or minimum of two tensors."""
    result = between(choose(first.low, second.low), choose(first.high, second.high))
    return replace(result, is_rounded=first.is_rounded and second.is_rounded)


_larger, _smaller = partial(_picked, np.maximum), partial(_picked, np.minimum)


def _clip(call: Call) -> Bound:
    floor = call.operand(1, exactly(call.setting("min", -math.inf)))
    ceiling = call.operand(2, exactly(call.setting("max", math.inf)))
    return _smaller(_larger(call.operand(0), floor), ceiling)


def _where(call: Call) -> Bound:
    first, second = call.broadcast(1), ZERO if _is_true_where_nonzero(call, call.value(2)) else call.broadcast(2)
    for kept, other in (first, second), (second, first):
        if kept.ball and other.ends == (0, 0):
            return replace(multiply(kept, FRACTION), is_rounded=kept.is_rounded)
    return hull(first, second)


def _is_true_where_nonzero(call: Call, value: ir.Value) -> bool:
    """Returns whether a Where's condition is `value` cast to bool, as in `mask.masked_fill(mask.bool(), fill)`."""
    chain = copied_from(call.value(0), CAST_OPS, lambda cast: tensor_dtype(cast.outputs[0]) is ir.DataType.BOOL)
    cast = next((result.producer() for result, source in pairwise(chain) if source is value), None)
    # A Cast in 16 bits would read a tiny number as zero.
    return cast is not None and not (is_float(value) and call.known.precision(cast) is not Precision.FP32)


def _cast(call: Call) -> Bound:
    source, result = tensor_dtype(call.value(0)), tensor_dtype(call.node.outputs[0])
    if source is None or result is None:
        return UNKNOWN
    if result.is_integer():
        return call.operand(0).box
    if not (is_float(call.node.outputs[0]) or result is ir.DataType.DOUBLE):
        return UNKNOWN
    x = call.operand(0)
    # A cast from one 16-bit type to the other rounds again.
    return replace(x, is_rounded=False) if result in LOW_DTYPES and x is not UNKNOWN else x


def _dequantise(call: Call) -> Bound:
    codes, zero = call.operand(0).merged(), call.operand(2, ZERO).merged()
    steps = add(codes, negate(zero))
    call.sums_up_to(steps.peak)  # The steps take the scale's type before they are multiplied by it.
    return _with_exp_error(call, multiply(steps, call.operand(1).merged()))


def _shape(call: Call) -> Bound:
    if (shape := call.shape()) is None:
        return between(0, LARGEST_SIZE)
    sizes = shape[call.setting("start", 0) : call.setting("end")]
    most = np.minimum([at_most(size) for size in sizes], LARGEST_SIZE)
    return between(np.where(most < LARGEST_SIZE, most, 0), most) if sizes else ZERO


def _range(call: Call) -> Bound:
    ends = hull(call.operand(0), call.operand(1)).merged()
    return (
        add(ends, plus_or_minus(ends.peak)) if is_float(call.node.outputs[0]) else ends
    )  # A range of floats is summed step by step, so its errors add up.


def _rotary(call: Call) -> Bound:
    """Bounds RotaryEmbedding, where each element becomes a sum of two: one times a cosine, the other times a sine."""
    rotated = call.operand(0).peak * (call.operand(1).peak + call.operand(2).peak)
    return _with_exp_error(call, plus_or_minus(max(rotated, call.operand(0).peak)))


RULES: dict[str, BoundRule] = {
    **dict.fromkeys(ops("Acos Asin"), _arc),
    **dict.fromkeys(ops("Cast CastLike"), _cast),
    **dict.fromkeys(ops("Celu Elu Selu"), _exponential_unit),
    **dict.fromkeys(ops("Cos Sin Softsign"), lambda call: add(plus_or_minus(1), _approximation_error(call))),
    **dict.fromkeys(ops("Gelu HardSwish Mish Swish com.microsoft.Gelu"), _gated),
    **dict.fromkeys(ops("LeakyRelu PRelu"), _leaky),
    **dict.fromkeys(ops("Mean Sum"), _sum),
    "Abs": lambda call: image_under(call.operand(0), np.abs, 0),
    "Add": _add,
    "Atan": _rising(np.arctan),
    "Ceil": lambda call: image_under(call.operand(0), np.ceil),
    "Clip": _clip,
    "ConstantOfShape": lambda call: exactly(fill_of(call.node).numpy().astype(np.float64).item()),
    "DequantizeLinear": _dequantise,
    "Div": _div,
    "Erf": _erf,
    "Exp": _exp,
    "Floor": lambda call: image_under(call.operand(0), np.floor),
    "HardSigmoid": lambda call: FRACTION,
    "Hardmax": lambda call: FRACTION,
    "Log": _log,
    "Max": lambda call: reduce(_larger, call.operands()),
    "Min": lambda call: reduce(_smaller, call.operands()),
    "Mul": _mul,
    "Neg": lambda call: negate(call.operand(0)),
    "Pow": _pow,
    "Range": _range,
    "Reciprocal": lambda call: _inverse(call, call.operand(0)),
    "Relu": lambda call: _NOT_NEGATIVE if (x := call.operand(0)) is UNKNOWN else _larger(x, ZERO),
    "RotaryEmbedding": _rotary,
    "Round": lambda call: image_under(call.operand(0), np.rint),
    "Shape": _shape,
    "Sigmoid": _rising(lambda x: (1 + np.tanh(x / 2)) / 2),
    "Sign": lambda call: plus_or_minus(1),
    "Softplus": _softplus,
    "Sqrt": _sqrt,
    "Sub": lambda call: add(call.broadcast(0), negate(call.broadcast(1))),
    "Tanh": _rising(np.tanh),
    "Where": _where,
}
