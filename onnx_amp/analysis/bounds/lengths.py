"""Finds `x / length(x)` in a normalisation that is written out, whose result is bounded whatever x is.

The planner's patterns may guess, since a wrong match costs only speed. Here each step must hold for every input:
it is in FP32, and can only make the divisor larger.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.bounds.bound import Bound, add, clipped, in_ball, plus_or_minus, summing_error
from onnx_amp.analysis.bounds.call import Call
from onnx_amp.analysis.bounds.known import KnownBounds
from onnx_amp.graph.dtypes import is_float
from onnx_amp.graph.ops import CAST_OPS
from onnx_amp.graph.walk import copied_from
from onnx_amp.options.choices import Precision

_LONGEST_CHAIN = 10
_SHORTEST_LENGTH = 1e-15  # FP32 itself loses the squares of anything shorter.
_ERROR_OF_THE_STEPS = 1e-3
_POWERS = {"Reciprocal": -1.0, "Sqrt": 0.5}
_ORDERS_AND_POWERS = {"ReduceL1": (1, 1.0), "ReduceL2": (2, 1.0), "ReduceSumSquare": (2, 2.0)}


class _Length(NamedTuple):
    """Says of a tensor t that it is never negative, and that `t ** (1 / power) >= factor * length(x)`."""

    order: int
    """The order of the norm that measures the length: 1 or 2."""
    power: float
    axes: tuple[int, ...] = ()
    """The axes that the length is taken over, counted from the last."""
    factor: float = 1.0

    def times(self, least: float, most: float) -> "_Length | None":
        """Returns what holds for t times a number in this range."""
        if not 0 < least <= most < math.inf:
            return None
        return self._replace(factor=self.factor * (least if self.power > 0 else most) ** (1 / self.power))


def normalised_bound(call: Call) -> Bound | None:
    """Returns the bound of a Div or a Mul that divides a tensor by its own length, or None if it does not."""
    if call.precision is not Precision.FP32 or len(call.known.flow.variables(call.node)) < 2:
        return None
    for top, bottom, power in [(0, 1, 1)] if call.op == "Div" else [(0, 1, -1), (1, 0, -1)]:
        search = _LengthSearch(call.known)
        search.x = search.uncast(call.value(top))
        length = search.length_in(call.value(bottom), _LONGEST_CHAIN)
        low, high = call.operand(bottom).ends
        floor = low if power > 0 else 1 / max(high, _SHORTEST_LENGTH)
        if length and length.power == power and floor > 0 and floor >= _SHORTEST_LENGTH * length.factor:
            return _quotient(call, top, length, floor if search.passed_a_rounding else None)
    return None


def _quotient(call: Call, top: int, length: _Length, floor_if_rounded: float | None) -> Bound:
    """Returns the bound of the operand at index `top`, divided by its own length.

    If a Cast has rounded x in only the dividend or only the divisor, the two differ by that rounding.
    `floor_if_rounded` is then the least that the divisor can be.
    """
    error = _ERROR_OF_THE_STEPS + (2 * Precision.BF16.step if floor_if_rounded else 0)
    radius = (1 + error) / length.factor
    whole = [axis for axis in length.axes if call.size(top, axis) and call.size(top, axis) == call.result_size(axis)]
    bound = in_ball(max(whole), length.order, radius) if whole else plus_or_minus(radius)
    if floor_if_rounded:
        bound = add(bound, plus_or_minus(2 * Precision.FP16.smallest_normal / floor_if_rounded))
    return clipped(bound, 0) if call.operand(top).ends[0] >= 0 else bound


@dataclass
class _LengthSearch:
    """Walks back from a divisor to x, to show that the divisor is at least a multiple of x's length."""

    known: KnownBounds
    x: ir.Value | None = None
    passed_a_rounding: bool = False

    def uncast(self, value: ir.Value) -> ir.Value:
        """Returns the value behind any Casts between floats, and notes whether one of them rounds."""
        *copies, source = copied_from(value, CAST_OPS | {"Identity"}, _is_between_floats)
        casts = filter(None, (copy.producer() for copy in copies))
        self.passed_a_rounding |= any(self.known.precision(cast) is not Precision.FP32 for cast in casts)
        return source

    def length_in(self, value: ir.Value, steps: int) -> _Length | None:
        """Returns how the value bounds the length of x, or None if that cannot be shown within this many steps."""
        if self.uncast(value) is self.x:
            return _Length(1, 1.0) if self.known.of(value).ends[0] >= 0 else None
        node = value.producer()
        if not steps or node is None or not is_float(value) or self.known.precision(node) is not Precision.FP32:
            return None
        call = Call(node, self.known)
        if call.has(0) and self.uncast(call.value(0)) is self.x and (first := self._first_step(call)):
            return first
        return self._later_step(call, steps - 1)

    def _first_step(self, call: Call) -> _Length | None:
        """Returns what holds for the result of a node that reads x itself."""
        if call.op == "Abs":
            return _Length(1, 1.0)
        if _exponent(call) == 2 or (call.op == "Mul" and self.uncast(call.value(1)) is self.x):
            return _Length(2, 2.0)
        if call.op in _ORDERS_AND_POWERS:
            order, power = _ORDERS_AND_POWERS[call.op]
            return _summed(call, _Length(order, power))
        return None

    def _later_step(self, call: Call, steps: int) -> _Length | None:
        """Returns what holds for a node's result, given what holds for one of its operands."""

        def length(index: int) -> _Length | None:
            return self.length_in(call.value(index), steps)

        if call.op in CAST_OPS or call.op in ("Expand", "Identity"):
            return length(0)
        if call.op in ("ReduceMean", "ReduceSum"):
            terms = length(0)
            return _summed(call, terms) if terms and not terms.axes and terms.power == terms.order else None
        if exponent := _exponent(call):
            return (base := length(0)) and base._replace(power=base.power * exponent)
        if call.op == "Clip" and not call.has(2) and call.setting("max", math.inf) >= Precision.FP32.largest:
            return (floored := length(0)) and (floored if floored.power > 0 else None)
        if call.op not in ("Add", "Div", "Max", "Mul") or len(call.node.inputs) != 2:
            return None
        for own, other in (0, 1), (1, 0):
            low, high = call.operand(other).ends
            # The test of the other operand comes first, so that the search does not wander down a residual stream.
            if (low >= 0 or call.op == "Max") and (found := length(own)):
                if call.op in ("Add", "Max"):
                    return found if found.power > 0 else None
                if call.op == "Div" and own == 0:
                    return found.times(1 / high, 1 / low) if low else None
                return (found._replace(power=-found.power) if call.op == "Div" else found).times(low, high)
        return None


def _is_between_floats(cast: ir.Node) -> bool:
    return is_float(cast.inputs[0]) and is_float(cast.outputs[0])


def _exponent(call: Call) -> float | None:
    """Returns the power to which the node raises its first operand, if it is one that a norm uses."""
    if call.op != "Pow":
        return _POWERS.get(call.op)
    least, most = call.known.of(call.value(1)).ends
    return least if least == most and least in (-1, -0.5, 0.5, 1, 2) else None


def _summed(call: Call, terms: _Length) -> _Length | None:
    """Returns what holds for a sum or a mean of the terms, with room for the error of summing them."""
    axes = call.reduced_axes()
    if not axes or not call.setting("keepdims", 1):
        return None
    count = call.elements(axes)
    if call.op == "ReduceMean" and math.isinf(count):
        return None
    share = 1 - summing_error(call.row_length(axes), Precision.FP32)
    share /= max(count, 1) if call.op == "ReduceMean" else 1
    return terms._replace(axes=tuple(axes)).times(share, 1.0)
