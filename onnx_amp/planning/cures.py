"""Makes a plan fit the bounds, wherever that is free.

Tensors whose bounds do not fit form stretches, such as from a layer along a residual stream to the next norm. A
stretch is cured whole or not at all: each product in it is rescaled by a few bits, and each elementwise node stays
FP32. In a deep CNN the bounds explode, no few bits will do, and the plan is left as it was.
"""

import math
from dataclasses import replace

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.analysis.proof import Prover
from onnx_amp.formats.plan import Decision, Rule
from onnx_amp.graph.ops import BROADCASTING_OPS, MAC_OPS, RESHAPE_OPS, SAME_SHAPE_OPS
from onnx_amp.options.choices import Precision
from onnx_amp.planning.spans import Spans

_MOST_BITS = 10  # an activation near 1 then still loses nothing
_GROWING = 256.0  # a bound above this comes from a layer, and not straight from a norm
_ROOM = 1.25  # so that the proof survives a little retraining, and the extra roundings that `inspect` allows for
_FUSED_IN_ANY_TYPE = BROADCASTING_OPS | RESHAPE_OPS | SAME_SHAPE_OPS


def free_overflow_fixes(
    flow: Dataflow, decisions: dict[ir.Node, Decision], prover: Prover, spans: Spans, precision: Precision
) -> dict[ir.Node, Decision]:
    """Returns the decisions that make the bounds fit at no cost in speed."""
    peak, limit = prover.bounds.peak, precision.largest / _ROOM
    low = [node for node in flow.nodes if decisions[node].is_low]
    bounded = [node for node in low if all(math.isfinite(peak(v)) for v in flow.outputs[node] + flow.inputs[node])]
    bounded = [node for node in bounded if not prover.fits(node, decisions[node], _ROOM)]
    if not bounded:
        return {}
    misfits = [node for node in low if not prover.fits(node, decisions[node], _ROOM)]
    cures = {node: _cure(flow, node, decisions[node], prover, spans, precision) for node in misfits}

    def backwards(node: ir.Node) -> list[ir.Node]:
        return flow.producers_of([value for value in flow.inputs[node] if peak(value) > _GROWING])

    def onwards(node: ir.Node, most: float = math.inf) -> list[ir.Node]:
        return [reader for v in flow.outputs[node] if limit < peak(v) <= most for reader in flow.readers[v]]

    incurable = [node for node in misfits if cures[node] is None and not prover.fits(node, decisions[node])]
    in_vain = set(reach(reach(incurable, backwards), lambda node: onwards(node, Precision.FP32.largest)))
    stretches = reach([node for node in bounded if node not in in_vain], onwards)
    return {node: cure for node in stretches if (cure := cures.get(node))}


def _cure(
    flow: Dataflow, node: ir.Node, decision: Decision, prover: Prover, spans: Spans, precision: Precision
) -> Decision | None:
    op, bounds = flow.op[node], prover.bounds
    reason = f"the weights let a tensor grow to the limit of {precision.name} on some input"
    if op not in MAC_OPS:
        is_free = op in _FUSED_IN_ANY_TYPE and decision.rule is not Rule.OVERRIDE
        return Decision(op, Precision.FP32, Rule.RANGE, reason) if is_free else None
    values = flow.outputs[node] + flow.inputs[node]
    peaks = [max(bounds.peak(values[0]), bounds.sums.get(node, 0.0)), *map(bounds.peak, values[1:])]
    needs = [spans.of(value)._replace(most=peak * _ROOM) for value, peak in zip(values, peaks, strict=True)]
    shifts = spans.shifts(node, needs)
    if shifts is None or sum(shifts) - sum(decision.shifts or ()) > _MOST_BITS:
        return None
    # One that the user lowered keeps that reason.
    told = decision if decision.rule is Rule.OVERRIDE else Decision(op, precision, Rule.RANGE, f"rescaled: {reason}")
    cure = replace(told, shifts=shifts)
    return cure if prover.fits(node, cure) else None
