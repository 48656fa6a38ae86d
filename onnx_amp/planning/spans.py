"""The range that each tensor needs, and what that implies: FP32 for some nodes, and a power of two for products."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.formats.plan import Decision, Rule, are_exact_shifts
from onnx_amp.graph.ops import LINEAR_OPS
from onnx_amp.graph.packed import unpacking_for
from onnx_amp.graph.products import Product
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision
from onnx_amp.planning.likely import ORDINARY, likely_sizes
from onnx_amp.planning.patterns.constants import ACTIVATION_PEAK

HEADROOM = 4.0
"""Real inputs may exceed the samples by this much."""
_WEIGHT_CREST = 8.0  # of a weight's peak over its typical element, outliers aside


class Span(NamedTuple):
    most: float
    """This size must not overflow."""
    typical: float
    """This is a peak that the tensor often has, which must stay well above the subnormals. It is zero if not known."""
    problem: str | None = None
    """This says why the tensor does not fit as it is."""


class Spans:
    """Gives each tensor's span, from the samples if there are any, and from the sizes that the weights make likely."""

    def __init__(self, flow: Dataflow, precision: Precision, ranges: Ranges | None) -> None:
        self._flow, self._precision, self._ranges = flow, precision, ranges or Ranges()
        self._likely = likely_sizes(flow, ranges)

    def of(self, value: ir.Value) -> Span:
        name, largest = self._precision.name, self._precision.largest
        measured = self._ranges.tensors.get(name_of(value))
        if (extent := self._flow.constants.get(value)) and not (measured and value.is_graph_input()):
            # Samples may replace a default. The patterns judge the tiny constants.
            problem = f"a constant overflows {name}" if extent.peak > largest else None
            return Span(extent.peak, min(extent.peak, _WEIGHT_CREST * extent.rms), problem)
        likely = self._likely.get(value, ORDINARY)
        most, peak = ACTIVATION_PEAK * likely.peak, measured.peak if measured else 0.0
        if HEADROOM * peak > largest:
            return Span(max(most, HEADROOM * peak), peak, f"on the samples a tensor overflows {name} or comes close")
        if most > largest:
            return Span(most, peak or likely.least, f"weights or constants make a tensor too large for {name}")
        if measured:
            vanishes = 0 < peak < self._precision.faintest_peak
            return Span(HEADROOM * peak, peak, f"on the samples a tensor vanishes in {name}" if vanishes else None)
        if likely.peak < self._precision.smallest_normal:
            return Span(most, likely.peak, f"weights or constants make a tensor too small for {name}")
        return Span(most, max(likely.least, self._precision.faintest_peak))

    def decisions(self) -> Iterator[tuple[ir.Node, Decision]]:
        """Yields a decision for each node with a tensor that does not fit."""
        flow = self._flow
        for node in flow.nodes:
            values = flow.outputs[node] + flow.inputs[node]
            if not self._ranges.tensors and self._likely.keys().isdisjoint(values):
                continue
            if problem := next((span.problem for value in values if (span := self.of(value)).problem), None):
                op = flow.op[node]
                shifts = self.shifts(node, [self.of(value) for value in values])
                if shifts and (self._ranges.covers(node) or not self._lifts_on_a_guess(node, shifts)):
                    yield node, Decision(op, self._precision, Rule.RANGE, f"rescaled: {problem}", shifts)
                else:
                    yield node, Decision(op, Precision.FP32, Rule.RANGE, problem)

    def shifts(self, node: ir.Node, spans: Sequence[Span]) -> tuple[int, int] | None:
        """Returns the least scaling that brings a product into range. `spans` has its result's, then its operands'."""
        flow = self._flow
        if flow.op[node] not in LINEAR_OPS or not 3 <= len(spans) <= (3 if flow.op[node] == "Einsum" else 4):
            return None
        if (
            any(math.isinf(span.most) for span in spans)
            or not 1 / ACTIVATION_PEAK**3 <= abs(Product(node).alpha) <= ACTIVATION_PEAK**3
        ):
            return None
        result, first, second, *bias = spans
        result = Span(
            max(span.most for span in (result, *bias)), result.typical or max((s.typical for s in bias), default=0)
        )
        operands = first, second
        shifts = [self._least(span) for span in operands]
        total = self._allowed(result)
        wanted = max(sum(shifts), total.start)
        if wanted >= total.stop:
            wanted = self._least(result) if total.stop <= 0 else total.stop - 1
        # Scaling a weight is free, so weights go first; among equals, the larger operand.
        is_weight = [value in flow.constants for value in flow.inputs[node]]
        for index in sorted((0, 1), key=lambda index: (not is_weight[index], -operands[index].typical)):
            # Packed weights are unpacked inside the product, so nothing may multiply them on the way.
            allowed = range(1) if index and unpacking_for(node) else self._allowed(operands[index])
            shifts[index] = min(max(wanted - shifts[1 - index], allowed.start), allowed.stop - 1)
        pair = shifts[0], shifts[1]
        are_allowed = all(shift in self._allowed(span) for shift, span in zip(pair, operands, strict=True))
        return pair if are_allowed and sum(pair) in total and are_exact_shifts(pair) else None

    def _lifts_on_a_guess(self, node: ir.Node, shifts: tuple[int, int]) -> bool:
        """Returns whether the shifts enlarge an activation that only seems faint, and so might overflow."""
        operands = self._flow.inputs[node][:2]
        return min(shifts) < 0 and any(self.of(each).most < 1 for each in operands if each not in self._flow.constants)

    def _allowed(self, span: Span) -> range:
        least = math.ceil(math.log2(span.most / self._precision.largest)) if span.most else -64
        return range(
            least, math.floor(math.log2(span.typical / self._precision.faintest_peak)) + 1 if span.typical else 65
        )

    def _least(self, span: Span) -> int:
        allowed = self._allowed(span)
        if allowed.stop <= 0:  # too small: lifting it to about 1 costs no more than lifting it just enough
            return max(round(math.log2(span.typical)), allowed.start)
        return max(allowed.start, 0)
