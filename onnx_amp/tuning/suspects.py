"""Guesses which nodes made a plan miss its budget, so that the search can try those first."""

import math
from typing import Any

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import LINEAR_OPS, SHAPE_OPS
from onnx_amp.graph.walk import sources_of
from onnx_amp.metrics import Validation
from onnx_amp.planning.patterns.states import is_cache
from onnx_amp.samples import Sample
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.diagnose import first_fault
from onnx_amp.tuning.trace import trace
from onnx_amp.validation.each_sample import SampleOutputs
from onnx_amp.validation.reference import ReferenceOutputs

_GROSS_DRIFT = 0.1  # less is the sum of many roundings, and has no one place to look for


def suspects(
    conversion: Conversion, reference: ReferenceOutputs[Any], missed: Validation, sample: Sample, max_drift: float
) -> list[list[ir.Node]]:
    """Returns sets of suspect nodes, the smallest first. `missed` judged the first plan, and `sample` shows why."""
    if not isinstance(reference, SampleOutputs) or len(conversion.graphs) > 1:
        # Over many steps, errors add up in what updates the state, and first in its arithmetic.
        flows = [graph.flow for graph in conversion.graphs.values()]
        updates = {node: flow.op[node] for flow in flows for node in _updating_the_state(flow)}
        return [[node for node, op in updates.items() if op not in LINEAR_OPS], list(updates)]
    flow = conversion.graphs[reference.driver.first].flow
    if _changed_a_shape(missed) and (deciding := _deciding_whole_numbers(flow)):
        return [deciding]
    if missed.smooth_drift > _GROSS_DRIFT or missed.excess == math.inf:
        candidate = conversion.render(conversion.plan())[reference.driver.first].model
        return _around_the_first_fault(flow, candidate, sample, max_drift)
    return []


def _updating_the_state(flow: Dataflow) -> list[ir.Node]:
    states = [state for state in flow.fed_back if not is_cache(flow, state)]
    ahead = set(reach([node for state in states for node in flow.readers[state]], flow.consumers))
    behind = reach(flow.producers_of([flow.fed_back[state] for state in states]), flow.producers)
    return [node for node in behind if node in ahead]


def _changed_a_shape(missed: Validation) -> bool:
    """An infinite drift has only that cause, or a new NaN or infinity."""
    return missed.drift == math.inf and not any(each.new_nans or each.new_infinities for each in missed.outputs)


def _deciding_whole_numbers(flow: Dataflow) -> list[ir.Node]:
    """Returns all that leads to a float that becomes an integer, which is how rounding changes a size."""

    def reads_values(node: ir.Node) -> bool:
        return flow.op[node] not in SHAPE_OPS

    def gives_integers(node: ir.Node) -> bool:
        return any(dtype.is_integer() for value in node.outputs if (dtype := tensor_dtype(value)))

    upstream = reach(filter(reads_values, filter(gives_integers, flow.nodes)), sources_of, reads_values)
    return [node for node in upstream if flow.inputs[node]]


def _around_the_first_fault(
    flow: Dataflow, candidate: ir.Model, sample: Sample, max_drift: float
) -> list[list[ir.Node]]:
    """Returns the nodes near the one where the trace goes wrong, and then all that feed it."""
    traced = trace(flow.model, candidate, sample)
    fault = first_fault(traced, max_drift) or max(traced, key=lambda each: each.added, default=None)
    culprit = next((node for node in flow.nodes if fault and fault.node and node.name == fault.node.name), None)
    if culprit is None:
        return []
    near = [culprit, *flow.producers(culprit)]
    wider = near + [node for each in near for node in flow.producers(each)]
    return [near, wider, reach([culprit], sources_of)]
