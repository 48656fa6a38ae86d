"""Asks TensorRT to sum a 16-bit product in FP32."""

import onnx_ir as ir

from onnx_amp.graph.dtypes import FLOAT, retype
from onnx_amp.graph.products import Product, is_gemm_with_bias
from onnx_amp.graph.walk import graph_of
from onnx_amp.rewrite.editor import Editor

_FP16 = ir.DataType.FLOAT16
_FIRST_OPSET_WITH_OPTIONAL_BIAS = 11


def widen_accumulator(editor: Editor, node: ir.Node) -> None:
    """Writes it as Cast, FP32 product, Cast.

    The operands and weights stay 16-bit, and TensorRT makes one kernel of the three.
    """
    add_bias_apart(editor, node)  # TensorRT runs a Gemm with an FP32 bias as an FP32 product, with FP32 weights.
    result = node.outputs[0]
    for index, operand in enumerate(node.inputs):
        if operand is not None:
            widened = editor.node("Cast", [operand], f"{operand.name}_fp32", FLOAT, to=int(FLOAT))
            graph_of(result).insert_before(node, widened)
            node.replace_input_with(index, widened.outputs[0])
    readers = result.uses()
    retype(result, FLOAT)
    editor.interpose(result, editor.cast(result, _FP16, "fp16"), readers, "sum")


def add_bias_apart(editor: Editor, node: ir.Node) -> None:
    """Moves the bias of an FP16 Gemm into an Add after it."""
    is_optional = editor.model.opset_imports[""] >= _FIRST_OPSET_WITH_OPTIONAL_BIAS
    if not (is_gemm_with_bias(node) and is_optional and Product(node).beta == 1):
        return
    result, bias = node.outputs[0], node.inputs[2]
    assert bias is not None
    readers = result.uses()
    node.resize_inputs(2)
    editor.interpose(result, editor.derive("Add", [result, bias], "biased", _FP16), readers, "product")
