"""Why a node cannot take a 16-bit type, whatever anyone wants."""

from functools import cache
from typing import Any

import onnx
import onnx.parser
import onnx_ir as ir

from onnx_amp.graph.dtypes import DTYPES
from onnx_amp.graph.ops import RANDOM_OPS, op_of, ops
from onnx_amp.graph.packed import Packed
from onnx_amp.graph.signatures import signature_of, slots_for
from onnx_amp.graph.walk import subgraphs
from onnx_amp.options.choices import Precision, Target
from onnx_amp.planning.targets import lack_reason, target_lacks

_TAKE_SCALES = ops(
    "DequantizeLinear DequantizePacked DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear "
    "com.microsoft.DequantizeLinear com.microsoft.QuantizeLinear"
)
_FIXED = {
    **dict.fromkeys(_TAKE_SCALES, "quantisation scales are kept exact"),
    **dict.fromkeys(RANDOM_OPS, "another type would draw other numbers"),
    "BitCast": "it reinterprets the bits of its input",
}


def obstacle(node: ir.Node, model: ir.Model, precision: Precision, target: Target) -> str | None:
    """Returns None if the node can run in `precision`."""
    op = op_of(node)
    if op in _FIXED and not unpacks_weights(node):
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
    opset = model.opset_imports.get(node.domain, 1)
    if slots_for(node, DTYPES[precision], model.opset_imports) is None:
        return f"its schema at opset {opset} does not let it change to {precision.name}"
    if not node.domain and not _body_takes(op, opset, precision):
        return "ONNX defines it by a function that computes in FP32"
    if signature_of(node, model.opset_imports) and target_lacks(target, node, opset, precision):
        return lack_reason(target, precision)
    return None


def unpacks_weights(node: ir.Node) -> bool:
    """Returns whether the node dequantises weights, and so may go low with their product. A bias does not count."""
    packed = Packed.of(node) if op_of(node) == "DequantizeLinear" else None
    return packed is not None and packed.stored.dtype is not ir.DataType.INT32


@cache
def _body_takes(op: str, opset: int, precision: Precision) -> bool:
    """Returns whether the operator's function, if ONNX checks it through one, takes this type.

    Its constants may be FP32.
    """
    schema: Any = onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None
    if schema is None or schema.has_type_and_shape_inference_function or not schema.has_function:
        return True
    inputs = [f"x{index}" for index in range(schema.min_input)]
    declared = ", ".join(f"{DTYPES[precision].name.lower()}[1, 1, 1, 1] {name}" for name in inputs)
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g ({declared}) => (y) {{ y = {op}({", ".join(inputs)}) }}'
    try:
        onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text), check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True
