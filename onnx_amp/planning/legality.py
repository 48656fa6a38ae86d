"""Why a node cannot take a 16-bit type, whatever anyone wants."""

import onnx_ir as ir

from onnx_amp.graph.dtypes import DTYPES
from onnx_amp.graph.ops import RANDOM_OPS, op_of, ops
from onnx_amp.graph.signatures import signature_of, slots_for
from onnx_amp.graph.walk import subgraphs
from onnx_amp.planning.targets import target_lacks
from onnx_amp.precision import Precision, Target

QUANTIZERS = ops(
    "DequantizeLinear DequantizePacked DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear "
    "com.microsoft.DequantizeLinear com.microsoft.QuantizeLinear"
)
_FIXED = {
    **dict.fromkeys(QUANTIZERS, "quantisation scales are kept exact"),
    **dict.fromkeys(RANDOM_OPS, "another type would draw other numbers"),
    "BitCast": "it reinterprets the bits of its input",
}


def obstacle(node: ir.Node, model: ir.Model, precision: Precision, target: Target) -> str | None:
    """None if the node can run in `precision`."""
    op = op_of(node)
    if op in _FIXED:
        return _FIXED[op]
    if node.attributes and any(True for _ in subgraphs(node)):
        return "control flow keeps the types of its state; the nodes inside are planned on their own"
    for value in *node.inputs, *node.outputs:
        if value is not None and value.name and type(value.type) is not ir.TensorType:
            return (
                "the type of one of its tensors is unknown"
                if value.type is None
                else "a sequence or an optional cannot be cast"
            )
    if slots_for(node, DTYPES[precision], model.opset_imports) is None:
        opset = model.opset_imports.get(node.domain, 1)
        return f"its schema at opset {opset} does not let it change to {precision.name}"
    if signature_of(node, model.opset_imports) and not node.domain and target_lacks(target, node, precision):
        return f"the {target} target has no {precision.name} version of it"
    return None
