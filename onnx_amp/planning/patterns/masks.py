"""Masks that are added to scores before a Softmax."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.ops import CAST_OPS, MAC_OPS, RESHAPE_OPS, SOFTMAXES, ops

_MASKING = ops("Add Max Sub Sum Where")
_KEEPS_A_MASK = _MASKING | RESHAPE_OPS | CAST_OPS | ops("Clip Concat ReduceMax Slice")
_SMALLEST_MASK = 100.0


def softmax_masks(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """softmax(scores + mask) and softmax(where(visible, scores, fill)).

    A mask of -1e9 becomes -inf in FP16, and a fully masked row then becomes NaN. One of -1e4 fits, but leaves
    no digits for the scores. A mask that is fed as an input may be either. TensorRT fuses attention as long as
    the first MatMul itself is low.
    """

    def is_on_the_way(node: ir.Node) -> bool:
        return flow.is_scaling(node) or flow.op[node] in _KEEPS_A_MASK

    def is_mask(value: ir.Value) -> bool:
        # An input that defaults to zeros is there to be fed.
        if value in flow.constants and (not value.is_graph_input() or flow.constants[value].peak):
            return flow.constants[value].peak >= _SMALLEST_MASK
        return value not in flow.learned

    softmaxes = flow.of_type(SOFTMAXES) + [
        node for node in flow.of_type(["Exp"]) if any(flow.op[each] == "ReduceSum" for each in flow.consumers(node))
    ]
    approach = reach(softmaxes, flow.producers, is_on_the_way)
    masking = [node for node in approach if flow.op[node] in _MASKING and any(map(is_mask, flow.inputs[node]))]
    ends, between = set(softmaxes), set(approach)
    masked = reach(masking, lambda node: [] if node in ends else flow.consumers(node), between.__contains__)

    def builds_mask(node: ir.Node) -> bool:
        return flow.op[node] not in MAC_OPS and flow.learned.isdisjoint(flow.outputs[node])

    for node in reach(masked, flow.producers, builds_mask):
        yield node, "it carries an attention mask, whose values do not fit 16 bits"
    for node in flow.of_type(["Attention"]):
        if len(node.outputs) > 3 and node.outputs[3].name:
            yield node, "it returns its masked scores, which do not fit 16 bits"
