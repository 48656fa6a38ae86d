"""Structures that a target refuses once they hold a Cast, although each of their operators could be 16-bit."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, nearby, reach
from onnx_amp.graph.ops import CAST_OPS
from onnx_amp.graph.walk import nodes_inside, subgraphs
from onnx_amp.options.choices import Precision, Target
from onnx_amp.options.declared import Policy


def target_conflicts(flow: Dataflow, policy: Policy) -> Iterator[tuple[ir.Node, str]]:
    """Yields the nodes that must stay FP32, and why."""
    if policy.computes_in_fp32:
        return
    if policy.target.covers(Target.TENSORRT):
        yield from _starts_of_loops_in_branches(flow)
    if policy.target.covers(Target.ONNXRUNTIME) and policy.precision.floats is Precision.BF16:
        yield from _ends_of_fused_norms(flow)


def _starts_of_loops_in_branches(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """Yields the first nodes of each loop inside an If.

    TensorRT fails on such a loop if too many nodes lie between its state and a tensor from outside.

    A Cast counts as one. A way of more than two fails in FP32 too, so nothing is kept for it.
    """
    inside = {node for choice in flow.of_type(["If"]) for node in nodes_inside(choice)}
    for body in (body for loop in flow.of_type(["Loop", "Scan"]) if loop in inside for body in subgraphs(loop)):
        first = [reader for value in body.inputs for reader in flow.readers[value]]
        varying = {*body.inputs, *(value for node in reach(first, flow.consumers) for value in node.outputs)}
        meetings = [node for node in nearby(first, flow.consumers, 1) if not varying.issuperset(flow.variables(node))]
        for node in *meetings, *(way for meeting in meetings for way in flow.producers(meeting) if way in first):
            yield node, "TensorRT cannot build a loop inside an If with a Cast at this place"


def _ends_of_fused_norms(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """Yields the gain, and what makes x, in x / sqrt(mean(x ** 2) + eps) * gain, where x may be centred first.

    ONNX Runtime fuses that with a Cast on either side, into a kernel that takes BF16 on both sides or on neither.
    No plan can promise both, since the search may move either side.
    """
    for power in flow.of_type(["Pow"]):
        divisions = [power]
        for op in "ReduceMean", "Add", "Sqrt", "Div":
            divisions = [reader for node in divisions for reader in flow.consumers(node) if flow.op[reader] == op]
        after = reach(divisions, flow.consumers, flow.is_one_of(CAST_OPS | {"Mul"}))
        if any(flow.op[node] == "Mul" for node in after):
            before = reach([power], flow.producers, flow.is_one_of(CAST_OPS | {"Sub"}))
            for node in *after, *(source for first in before for source in flow.producers(first)):
                yield node, "ONNX Runtime fuses the norm beside it, and has no kernel for one that is partly BF16"
