"""Names what TensorRT will refuse in a converted model, so that nobody learns it only from a failed build."""

from collections import defaultdict

import onnx_ir as ir

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.eight_bit import DEQUANTIZERS, QUANTIZERS
from onnx_amp.graph.ops import INTEGER_PRODUCTS, SHAPE_OPS, of_onnx_runtime, op_of, ops
from onnx_amp.graph.packed import Packed
from onnx_amp.graph.signatures import is_standard, signature_of
from onnx_amp.graph.walk import all_nodes
from onnx_amp.text import some

# TensorRT's parser goes by an operator's name alone, and so reads these as if they were ONNX's.
_READ_ALL_THE_SAME = ops("LayerNormalization SimplifiedLayerNormalization") | of_onnx_runtime("Gelu Trilu")
_QUANTISING = QUANTIZERS | DEQUANTIZERS
_FOR_ONNX_RUNTIME = "Convert with --target onnxruntime, or start from the model as it was exported."


def unbuildable(model: ir.Model) -> list[str]:
    """Returns a warning for each cause."""
    found: defaultdict[str, dict[str, ir.Node]] = defaultdict(dict)
    for node in all_nodes(model.graph):
        if cause := _cause(node, model):
            found[cause].setdefault(op_of(node), node)
    for value in model.graph.inputs:
        for node in value.consumers() if tensor_dtype(value) is ir.DataType.UINT8 else ():
            if op_of(node) not in SHAPE_OPS | _QUANTISING | {"Cast"}:
                found[f"it takes the uint8 input '{value.name}' only into a Cast. Cast it first."][op_of(node)] = node
    named = {cause: [f"{op} ('{node.name}')" for op, node in nodes.items()] for cause, nodes in found.items()}
    return [f"TensorRT will not build {some(nodes, 8)}: {cause}" for cause, nodes in named.items()]


def _cause(node: ir.Node, model: ir.Model) -> str | None:
    op = op_of(node)
    if op in _QUANTISING:
        return _in_quantising(node)
    if op in INTEGER_PRODUCTS or op == "DynamicQuantizeLinear":
        return f"it quantises only by pairs of QuantizeLinear and DequantizeLinear. {_FOR_ONNX_RUNTIME}"
    is_own = not node.domain and is_standard(node, model.opset_imports)
    # An operator that ONNX Runtime does not know either is a plugin, and a few that it knows are named as such.
    if is_own or op in _READ_ALL_THE_SAME or op.endswith("_TRT") or not signature_of(node, model.opset_imports):
        return None
    return f"only ONNX Runtime has such operators. {_FOR_ONNX_RUNTIME}"


def _in_quantising(node: ir.Node) -> str | None:
    zeros, packed = constant_of(node.inputs[2]) if node.inputs[2:] else None, Packed.of(node)
    if (zeros is not None and zeros.numpy().astype("f").any()) or (packed and not packed.stored.dtype.is_signed()):
        return f"it takes only signed weights, and no zero point but 0. {_FOR_ONNX_RUNTIME}"
    if packed and packed.stored.dtype.bitwidth == 8 and (packed.scales.numpy() <= 0).any():
        return f"it takes only scales above 0. {_FOR_ONNX_RUNTIME}"
    return None
