"""Takes the quantisation out of any tool's FP16 model, which leaves the model that its engine must beat."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_amp.graph.constants import constant_behind
from onnx_amp.graph.eight_bit import Rounded, rounding_behind
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.packed import Packed
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.products import Product
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, present_inputs
from onnx_amp.rewrite.editor import Editor
from onnx_amp.rewrite.equalise import Divisors, Factors, multiply_constants
from onnx_amp.rewrite.weights import unpack


def dequantised(source: ModelSource) -> ir.Model:
    """Returns a copy whose layers read their activations as they are, and their rounded weights as floats."""
    model = prepare(source).model
    editor = Editor(model)
    for packed in filter(None, map(Packed.of, editor.nodes)):
        unpack(editor, packed)
    factors: Factors = {}
    for node in all_nodes(model.graph):
        for index, value in enumerate(node.inputs):
            if value and (rounded := rounding_behind(value)):
                _read_unrounded(node, index, rounded, factors)
    multiply_constants(editor, factors)
    RemoveUnusedNodesPass()(model)
    forget_inferred_types(model)
    return model


def _read_unrounded(node: ir.Node, index: int, rounded: Rounded, factors: Factors) -> None:
    """Makes the node read its activation as it was.

    Token scales and an equalising Mul serve only rounding, so go too.
    """
    source, axis = rounded.equalised, Product(node).weight_axes[0]
    if source.dtype is not present_inputs(node)[index].dtype:
        return
    weights = constant_behind(node.inputs[1]) if index == 0 and op_of(node) in ("Conv", "Gemm", "MatMul") else None
    if weights is not None and len(weights.shape) > 1 and weights.shape[axis] == len(rounded.equalising):
        factors[node, 1] = np.reciprocal(Divisors(rounded.equalising, _axes_after(axis, weights)).values)
        source = rounded.activation
    node.replace_input_with(index, source)
    for scaling in node.outputs[0].consumers() if rounded.peaks else ():
        if op_of(scaling) == "Mul" and scaling.inputs[1] is rounded.peaks:
            scaling.op_type = "Identity"
            scaling.resize_inputs(1)


def _axes_after(axis: int, tensor: ir.TensorProtocol) -> int:
    rank = max(len(tensor.shape), 1)
    return rank - 1 - axis % rank
