"""Normalisations written out as arithmetic, and other guarded divisions."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.ops import CAST_OPS, RESHAPE_OPS, ops
from onnx_amp.graph.walk import origin_of
from onnx_amp.planning.lists import SUMS

_REDUCTIONS = SUMS | ops("AveragePool GlobalAveragePool ReduceMean")
_COPYING_OPS = CAST_OPS | {"Identity"}
_TRANSPARENT = RESHAPE_OPS | CAST_OPS | ops("Expand If Pad Tile")
_ADJUSTMENTS = ops("Add Clip Div Max Mul Sub Sum Where")  # of a statistic, by a constant, a length or a mask
_PROBABILITIES = ops("Sigmoid Softmax")
_LARGEST_EPSILON = 1e-3
_LONGEST_CHAIN = 24
_LONGEST_DETOUR = 4


def normalisations(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """x / f(reduce(g(x))): LayerNorm, RMSNorm, L2 normalisation and Softmax, decomposed.

    The square of 256 overflows FP16 and that of 1e-4 vanishes, and the division then hides it. The quotient
    is bounded, so protection ends there.
    """
    self_products = [node for node in flow.of_type(["Einsum"]) if is_square(flow, node)]
    for reduction in *flow.of_type(_REDUCTIONS), *self_products:
        before = _statistic(flow, reduction)
        squares = flow.op[reduction] in ("ReduceL2", "ReduceSumSquare") or any(is_square(flow, n) for n in before)
        after = _up_to_division(flow, reduction)
        if after and (squares or any(flow.op[node] in ("Abs", "Exp") for node in before) or flow.op[reduction] in SUMS):
            for node in *before, *after, *_late_centring(flow, after), *_dot_products(flow, after):
                yield node, "part of a decomposed normalisation"


def guarded_denominators(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """y / (x + eps), y / max(x, eps), log(x + eps) and the like.

    The guard exists because x gets tiny. In FP16 both x and eps lose their digits or become zero.
    """
    for guard in flow.of_type(ops("Add Clip Max Sum Where")):
        bounds = guard.inputs[1:2] if flow.op[guard] == "Clip" else guard.inputs
        floors = [flow.constants[value].high for value in bounds if value is not None and value in flow.constants]
        floors.append(guard.attributes.get_float("min", 0.0))
        if any(0 < floor <= _LARGEST_EPSILON for floor in floors) and (after := _up_to_division(flow, guard)):
            logs = [node for each in after for node in flow.consumers(each) if flow.op[node] == "Log"]
            for node in *_statistic(flow, guard), *_probabilities(flow, guard), *after, *logs:
                yield node, "guarded by a tiny epsilon or floor"


def magnitudes(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """sqrt(sum(x * x)) and sqrt(a * a + b * b): the root fits 16 bits where the squares do not."""
    for root in flow.of_type(["Pow", "Sqrt"]):
        before = _statistic(flow, root) if 0 < _exponent(flow, root) < 1 else []
        if any(is_square(flow, node) for node in before[1:]):
            for node in before:
                yield node, "part of a root of squares, which overflow or vanish in 16 bits"


def _exponent(flow: Dataflow, node: ir.Node) -> float:
    """Returns the power that the node raises its input to; 1 if it does not, or if that is not known."""
    if flow.op[node] == "Pow" and (exponent := node.inputs[1]) is not None and exponent in flow.constants:
        return flow.constants[exponent].high
    return {"Reciprocal": -1.0, "Sqrt": 0.5}.get(flow.op[node], 1.0)


def is_square(flow: Dataflow, node: ir.Node) -> bool:
    if flow.op[node] not in ("Einsum", "Mul") or len(node.inputs) != 2:
        return flow.op[node] == "Pow"
    return origin_of(node.inputs[0], _COPYING_OPS) is origin_of(node.inputs[1], _COPYING_OPS)


def _passes_on(flow: Dataflow, node: ir.Node) -> bool:
    """Returns whether the result is still the one quantity that came in."""
    return flow.op[node] in _TRANSPARENT or (flow.op[node] in _ADJUSTMENTS and _has_one_signal(flow, node))


def _has_one_signal(flow: Dataflow, node: ir.Node) -> bool:
    variables = flow.variables(node)
    return len(variables) == 1 or sum(value not in flow.from_integers for value in variables) == 1


def _is_statistic(flow: Dataflow, node: ir.Node, steps: int = _LONGEST_DETOUR) -> bool:
    """Returns whether it gives a sum, a square or a root, perhaps adjusted or combined since."""
    if flow.op[node] in _REDUCTIONS or flow.op[node] == "Sqrt" or is_square(flow, node):
        return flow.from_integers.isdisjoint(flow.outputs[node])
    if steps and _passes_on(flow, node):
        return any(_is_statistic(flow, producer, steps - 1) for producer in flow.producers(node))
    return steps > 0 and _combines_statistics(flow, node, steps - 1)


def _combines_statistics(flow: Dataflow, node: ir.Node, steps: int = _LONGEST_DETOUR) -> bool:
    """E[x*x] - E[x]**2, a*a + b*b, or the product of two lengths under a cosine."""
    if flow.op[node] not in ("Add", "Mul", "Sub"):
        return False
    producers = flow.producers(node)
    return len(producers) == 2 and all(_is_statistic(flow, each, steps) for each in producers)


def _statistic(flow: Dataflow, start: ir.Node) -> list[ir.Node]:
    """Returns `start`, and the roots, sums, squares and centring that lead to it."""

    def is_part(node: ir.Node) -> bool:
        op = flow.op[node]
        if op in _REDUCTIONS or op in ("Abs", "Exp", "Sqrt") or is_square(flow, node):
            return True
        # Centring takes a statistic; a residual Add does not.
        if op in ("Add", "Sub") and any(flow.op[n] in _REDUCTIONS or is_square(flow, n) for n in flow.producers(node)):
            return True
        return _is_statistic(flow, node)

    return reach([start], flow.producers, is_part)


def _probabilities(flow: Dataflow, guard: ir.Node) -> list[ir.Node]:
    """Returns the way from a Sigmoid or Softmax to `guard`. In 16 bits p vanishes near 0, and 1 - p near 1."""
    backwards = flow.producers_until(_PROBABILITIES)
    way = reach([guard], backwards, lambda node: flow.op[node] in _PROBABILITIES or _passes_on(flow, node))
    return way if any(flow.op[node] in _PROBABILITIES for node in way) else []


def _up_to_division(flow: Dataflow, start: ir.Node) -> list[ir.Node]:
    """Returns the nodes from `start` to those that divide by it or take its logarithm; empty if none does."""
    found: list[ir.Node] = []
    paths = [([start], False)]
    for path, inverted in paths:
        for node in flow.consumers(path[-1]):
            op = flow.op[node]
            divides = op == "Div" and node.inputs[1] in path[-1].outputs
            inverts = _exponent(flow, node) < 0 or (divides and len(flow.variables(node)) == 1)
            ends = divides or op == "Log" or (inverted and op == "Mul")
            if inverts or ends:
                found += [*path, node]
            if ends and len(flow.variables(node)) > 1:
                continue
            goes_on = inverts or op in ("Pow", "Sqrt") or _passes_on(flow, node)
            if (goes_on or (not inverted and _combines_statistics(flow, node))) and len(paths) < _LONGEST_CHAIN:
                paths.append(([*path, node], inverted or inverts))
    return found


def _dot_products(flow: Dataflow, scaled: list[ir.Node]) -> list[ir.Node]:
    """Returns the sum(a * b) above the line of a cosine, which is as large as the squares below it."""
    quotients = [node for node in scaled if flow.op[node] == "Div"]
    sums = [each for node in quotients for each in flow.producers(node) if flow.op[each] == "ReduceSum"]
    products = [each for node in sums for each in flow.producers(node) if flow.op[each] == "Mul"]
    products = [node for node in products if not _has_one_signal(flow, node)]
    return sums + products if products else []


def _late_centring(flow: Dataflow, scaled: list[ir.Node]) -> list[ir.Node]:
    """x * k + (beta - mean * k), as TensorFlow writes it: two large terms that cancel."""
    means = [
        node
        for node in scaled
        if flow.op[node] == "Mul"
        and len(set(flow.variables(node))) == 2
        and any(flow.op[each] in ("GlobalAveragePool", "ReduceMean") for each in flow.producers(node))
    ]

    def onwards(node: ir.Node) -> list[ir.Node]:
        return flow.consumers(node) if node in means or len(flow.variables(node)) == 1 else []

    return reach(means, onwards, lambda node: flow.op[node] in ("Add", "Sub"))
