"""Applies the rules in graph order, and finds a bound that every iteration of a loop keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.bounds import elementwise, movement, norms, products, reductions
from onnx_amp.analysis.bounds.bound import UNKNOWN, Bound, between, compact, hull, rounded, widened
from onnx_amp.analysis.bounds.call import Call
from onnx_amp.analysis.bounds.known import KnownBounds, is_wide_float, range_of_type
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.analysis.sizes import at_most
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, MOVEMENT_OPS, ops
from onnx_amp.graph.walk import present_inputs, subgraphs
from onnx_amp.options.choices import Precision

_RULES = {**elementwise.RULES, **movement.RULES, **norms.RULES, **products.RULES, **reductions.RULES}
_KEEPS_INFINITIES = MOVEMENT_OPS | CAST_OPS | {"Add"}
_DROPS_INFINITIES = ops("Clip Exp GlobalMaxPool LogSoftmax Max MaxPool ReduceMax Relu Sigmoid Softmax TopK")
_DEFINED_EVERYWHERE = ops(
    "Constant EyeLike If Loop NonMaxSuppression Optional OptionalGetElement RoiAlign Scan ConcatFromSequence "
    "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SplitToSequence"
)
"""The operators that have no rule, but make no NaN or infinity out of finite numbers."""
_INTEGER_ERROR = 2.0**-50
_GUESSES_AT_A_STATE = 2
_DEEPEST_GUESSING = 2  # Each loop around a loop multiplies the passes over its body.


class Bounds(KnownBounds):
    """The bound of every tensor, for any input within `fed`, as long as no 16-bit tensor before it has overflowed.

    `precision` is the lowest that each node may compute in. The bounds still hold if more of them are FP32.
    """

    def __init__(
        self, flow: Dataflow, precision: Callable[[ir.Node], Precision], fed: Mapping[ir.Value, Bound]
    ) -> None:
        super().__init__(flow, precision, fed)
        self.sums: dict[ir.Node, float] = {}
        """The largest partial sum inside each node that a rule was applied to."""
        self._undefined: set[ir.Node] = set()
        self._needed_integers = _integers_that_matter(flow)
        with np.errstate(all="ignore"):
            self._run(flow.model.graph, 0)

    def peak(self, value: ir.Value) -> float:
        """Returns the largest magnitude that the value's finite elements may have."""
        extent = None if value in self.found else self.flow.constants.get(value)
        if extent and extent.is_finite and self.stored(value) is not None:
            return extent.peak
        bound = self.of(value)
        return np.inf if bound is UNKNOWN else (bound.finite or bound).peak

    def may_be_undefined(self, node: ir.Node) -> bool:
        """Returns whether a small change to the node's operands might turn a finite result into NaN or infinity."""
        if node in self.sums:
            return node in self._undefined
        makes_floats = any(is_wide_float(value) or (value.name and value.type is None) for value in node.outputs)
        return makes_floats and self.flow.op[node] not in _DEFINED_EVERYWHERE

    def allows_for(self, value: ir.Value, shift: int, precision: Precision) -> bool:
        """Returns whether the bounds have room for what a product loses if it divides this tensor by 2 ** shift."""
        if value in self.found and products.holds_probabilities(self.found[value]):
            return False
        return not 0 < self.peak(value) < precision.faintest_peak * 2.0**shift

    def _run(self, graph: ir.Graph, depth: int) -> None:
        for node in graph:
            op = self.flow.op[node]
            if op in ("If", "Loop", "Scan"):
                self._record(node, self._branches(node, depth) if op == "If" else self._loop(node, depth))
            elif op in _RULES and (any(map(is_wide_float, node.outputs)) or node in self._needed_integers):
                self._apply(node)

    def _apply(self, node: ir.Node) -> None:
        call = Call(node, self)
        results = self._results(call)
        is_masked = any(self.found[value].finite for value in present_inputs(node) if value in self.found)
        call.is_undefined |= is_masked and call.op not in _KEEPS_INFINITIES | _DROPS_INFINITIES
        if is_masked and call.op in _KEEPS_INFINITIES:
            call.of_finite_elements = True
            results = [replace(whole, finite=part) for whole, part in zip(results, self._results(call), strict=True)]
        dtype = tensor_dtype(node.outputs[0])
        if dtype and dtype.is_integer() and call.largest_sum > dtype.max:  # A sum may wrap around before it is divided.
            results = [UNKNOWN] * len(results)
        self.sums[node] = call.largest_sum
        (self._undefined.add if call.is_undefined else self._undefined.discard)(node)
        self._record(node, results)

    def _results(self, call: Call) -> list[Bound]:
        """Applies the node's rule, and returns a bound for each of its results."""
        try:
            found = _RULES[call.op](call)
        except (ValueError, IndexError, TypeError):  # The node's shapes or attributes contradict each other.
            call.sums_up_to(np.inf)
            call.is_undefined = True
            found = UNKNOWN
        found = found if isinstance(found, list) else [found]
        return [*found, *[UNKNOWN] * len(call.node.outputs)][: len(call.node.outputs)]

    def _record(self, node: ir.Node, results: Sequence[Bound]) -> None:
        for value, bound in zip(node.outputs, results, strict=True):
            self.found[value] = self._as_stored(node, value, bound)

    def _as_stored(self, node: ir.Node, value: ir.Value, bound: Bound) -> Bound:
        """Returns the bound of a result once it is stored in its type, which rounds it or may wrap it around."""
        dtype = tensor_dtype(value)
        if bound is UNKNOWN or dtype is None:
            return range_of_type(dtype)
        if is_float(value) or dtype is ir.DataType.DOUBLE:
            shape = self.flow.shapes.certain(value) if bound.ball else None
            row = at_most(shape[bound.ball.axis] if shape and bound.ball else None)
            return compact(rounded(bound, self.precision(node), row))
        if not dtype.is_integer() or not range_of_type(dtype).holds(bound):  # It may have wrapped around.
            return range_of_type(dtype)
        # Division and casts cut off the fraction, and a double holds large integers only to a share of their size.
        slack = np.floor(bound.magnitude * _INTEGER_ERROR)
        low = np.floor(bound.low) - np.where(bound.low == 0, 0, slack)
        return compact(between(low, np.ceil(bound.high) + slack))

    def _branches(self, node: ir.Node, depth: int) -> list[Bound]:
        returned = []
        for branch in subgraphs(node):
            self._run(branch, depth)
            returned.append(list(map(self.of, branch.outputs)))
        # The branches' results may differ in shape.
        return [hull(first.merged(), second.merged()) for first, second in zip(*returned, strict=True)]

    def _loop(self, node: ir.Node, depth: int) -> list[Bound]:
        """Returns the bounds of a Loop's or a Scan's results.

        They hold by induction: if the body returns each state within the bound that it got it in, it always does.
        """
        body, scanned = node.attributes["body"].as_graph(), node.attributes.get_int("num_scan_inputs", 0)
        if scanned and len(node.inputs) != len(body.inputs):  # A Scan has one more input at opset 8.
            return [UNKNOWN] * len(node.outputs)
        # A Loop's body takes a counter and a condition first, and returns a condition first.
        skipped, unused = (0, 0) if scanned else (2, 1)
        outer = [self.of(value).merged() if value else UNKNOWN for value in node.inputs[skipped:]]
        states, rows = outer[: len(outer) - scanned], outer[len(outer) - scanned :]
        guesses = _GUESSES_AT_A_STATE
        if depth >= _DEEPEST_GUESSING:
            states = [UNKNOWN] * len(states)
        while True:
            for value, bound in zip(body.inputs[skipped:], (*states, *rows), strict=True):
                self.found[value] = range_of_type(tensor_dtype(value)) if bound is UNKNOWN else _unrounded(bound)
            self._run(body, depth + 1)
            returned = [self.of(value).merged() for value in body.outputs[unused:]]
            grown = [_grown(state, again, guesses > 0) for state, again in zip(states, returned, strict=False)]
            if all(state is again for state, again in zip(states, grown, strict=True)):
                return [*map(_unrounded, states), *returned[len(states) :]]
            states, guesses = grown, guesses - 1


def _unrounded(bound: Bound) -> Bound:
    """Marks a bound as not rounded, since a state that came in rounded may come back from an FP32 node."""
    return bound if bound is UNKNOWN else replace(bound, is_rounded=False)


def _grown(state: Bound, returned: Bound, is_guessing: bool) -> Bound:
    """Returns the next bound to try for a state, which is `state` itself if that holds what the body returned."""
    if state.holds(returned):
        return state
    return widened(hull(state, returned), 4) if is_guessing else UNKNOWN


def _integers_that_matter(flow: Dataflow) -> set[ir.Node]:
    """Returns the nodes that compute integers on which a float's value depends.

    Most integers are only sizes and indices.
    """

    def makers(node: ir.Node) -> list[ir.Node]:
        values = [] if flow.op[node] == "Shape" else present_inputs(node)
        return [maker for value in values if not is_float(value) and (maker := value.producer())]

    return set(reach([node for node in flow.of_type([*CAST_OPS, "Pow"]) if flow.outputs[node]], makers))
