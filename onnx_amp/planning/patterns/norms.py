"""Normalisations written out as arithmetic, and other guarded divisions."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.graph.ops import CAST_OPS, RESHAPE_OPS, ops
from onnx_amp.planning.dataflow import Dataflow, reach
from onnx_amp.planning.lists import SUMS

_REDUCTIONS = SUMS | ops("AveragePool GlobalAveragePool ReduceMean")
_TRANSPARENT = RESHAPE_OPS | CAST_OPS | ops("Expand Tile")
_ADJUSTMENTS = ops("Add Clip Div Max Mul Sub")  # of a statistic, when the other operand is a constant
_LARGEST_EPSILON = 1e-3
_LONGEST_CHAIN = 16


def normalisations(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """x / f(reduce(g(x))): LayerNorm, RMSNorm, L2 normalisation and Softmax, decomposed.

    The square of 256 overflows FP16 and that of 1e-4 vanishes, and the division then hides it. The quotient
    is bounded, so protection ends there.
    """
    for reduction in flow.of_type(_REDUCTIONS):
        before = _statistic(flow, reduction)
        squares = flow.op[reduction] in ("ReduceL2", "ReduceSumSquare") or any(_is_square(flow, n) for n in before)
        after = _up_to_division(flow, reduction)
        if after and (squares or any(flow.op[node] in ("Abs", "Exp") for node in before) or flow.op[reduction] in SUMS):
            for node in *before, *after:
                yield node, "part of a decomposed normalisation"


def guarded_denominators(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """y / (x + eps), y / max(x, eps), log(x + eps) and the like.

    The guard exists because x gets tiny. In FP16 both x and eps lose their digits or become zero.
    """
    for guard in flow.of_type(ops("Add Clip Max")):
        bounds = guard.inputs[1:2] if flow.op[guard] == "Clip" else guard.inputs
        floors = [flow.constants[value].high for value in bounds if value is not None and value in flow.constants]
        floors.append(guard.attributes.get_float("min", 0.0))
        if any(0 < floor <= _LARGEST_EPSILON for floor in floors) and (after := _up_to_division(flow, guard)):
            for node in *_statistic(flow, guard), *after:
                yield node, "guarded by a tiny epsilon or floor"


def _is_square(flow: Dataflow, node: ir.Node) -> bool:
    return flow.op[node] == "Pow" or (flow.op[node] == "Mul" and node.inputs[0] is node.inputs[1])


def _statistic(flow: Dataflow, start: ir.Node) -> list[ir.Node]:
    """`start`, and the roots, sums, squares and centring that lead to it."""

    def is_part(node: ir.Node) -> bool:
        op = flow.op[node]
        if op in _REDUCTIONS or op in ("Abs", "Exp", "Sqrt") or _is_square(flow, node):
            return True
        # Centring, E[x*x] - E[x]**2 and a*a + b*b combine statistics; a residual Add does not.
        statistics = [n for n in flow.producers(node) if flow.op[n] in _REDUCTIONS or _is_square(flow, n)]
        if op in ("Add", "Sub") and statistics:
            return True
        passes_on = op in _TRANSPARENT or (op in _ADJUSTMENTS and len(flow.variables(node)) == 1)
        return passes_on and any(flow.op[n] in _REDUCTIONS or flow.op[n] == "Sqrt" for n in flow.producers(node))

    return reach([start], flow.producers, is_part)


def _up_to_division(flow: Dataflow, start: ir.Node) -> list[ir.Node]:
    """The nodes from `start` to those that divide by it or take its logarithm; empty if none does."""
    found: list[ir.Node] = []
    paths = [([start], False)]
    for path, inverted in paths:
        value = path[-1].outputs[0]
        for node in flow.readers[value]:
            op, alone = flow.op[node], len(flow.variables(node)) == 1
            divides = op == "Div" and node.inputs[1] is value
            exponent = flow.constants.get(node.inputs[1]) if op == "Pow" and node.inputs[1] is not None else None
            inverts = op == "Reciprocal" or (divides and alone) or (exponent is not None and exponent.high < 0)
            if inverts or divides or op == "Log" or (inverted and op == "Mul"):
                found += [*path, node]
            passes_on = op in _TRANSPARENT or op in ("Pow", "Sqrt") or (op in _ADJUSTMENTS and alone)
            combines = (
                op == "Sub" and not inverted and flow.op[path[-1]] in _REDUCTIONS and _both_statistics(flow, node)
            )
            if (inverts or passes_on or combines) and len(paths) < _LONGEST_CHAIN:
                paths.append(([*path, node], inverted or inverts))
    return found


def _both_statistics(flow: Dataflow, node: ir.Node) -> bool:
    parts = [flow.op[each] in _REDUCTIONS or _is_square(flow, each) for each in flow.producers(node)]
    return len(parts) == 2 and all(parts)
