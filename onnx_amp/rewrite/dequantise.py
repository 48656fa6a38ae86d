"""Takes the 8 bits out of any tool's FP16 model, which leaves the model that its engine must beat."""

from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_amp.graph.constants import constant_behind, constant_of
from onnx_amp.graph.eight_bit import Rounded, rounding_behind
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.products import Product
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, graph_of, name_of, present_inputs
from onnx_amp.rewrite.editor import Editor
from onnx_amp.rewrite.equalise import Constants, Divisors


def dequantised(source: ModelSource) -> ir.Model:
    """Returns a copy whose layers read their activations as they are, and their rounded weights as floats."""
    model = prepare(source).model
    editor, stored = Editor(model), dict[object, ir.Value]()
    restoring = [node for node in editor.nodes if op_of(node) == "DequantizeLinear"]
    for node in restoring:
        if constant_of(node.inputs[0]) is not None and (weights := _as_floats(node)):
            [result], first = node.outputs, present_inputs(node)[0]
            if node.inputs not in stored:
                stored[node.inputs] = editor.initializer(weights, name_of(result), graph_of(first))
            result.replace_all_uses_with(stored[node.inputs])
    constants = Constants(editor)
    for node in all_nodes(model.graph):
        for index, value in enumerate(node.inputs):
            if value and (rounded := rounding_behind(value)):
                _read_unrounded(node, index, rounded, constants)
    RemoveUnusedNodesPass()(model)
    forget_inferred_types(model)
    return model


def _as_floats(restoring: ir.Node) -> ir.TensorProtocol | None:
    """Weights in blocks stay as they are, since they are unpacked inside a 16-bit product anyway."""
    parts, dtype = list(map(constant_of, present_inputs(restoring))), restoring.outputs[0].dtype
    stored, scales, *zeros = (part for part in parts if part is not None) if None not in parts else (None, None)
    if (
        stored is None
        or scales is None
        or dtype is None
        or len(scales.shape) > 1
        or restoring.outputs[0].is_graph_output()
    ):
        return None
    later_axes = _axes_after(restoring.attributes.get_int("axis", 1), stored)
    return ir.LazyTensor(
        partial(_restored, stored, scales, zeros, later_axes, dtype), dtype, ir.Shape(stored.shape.numpy())
    )


def _restored(
    stored: ir.TensorProtocol,
    scales: ir.TensorProtocol,
    zeros: list[ir.TensorProtocol],
    later_axes: int,
    dtype: ir.DataType,
) -> ir.TensorProtocol:
    shape = (-1, *[1] * later_axes) if scales.size > 1 else ()
    steps = stored.numpy().astype(np.float32) - sum(each.numpy().astype(np.float32).reshape(shape) for each in zeros)
    return ir.Tensor(np.asarray(steps * scales.numpy().reshape(shape), dtype.numpy()))


def _read_unrounded(node: ir.Node, index: int, rounded: Rounded, constants: Constants) -> None:
    """A scale for each token and an equalising Mul serve only the rounding, so they go with it."""
    weights = (
        constant_behind(node.inputs[1]) if rounded.equalising and op_of(node) in ("Conv", "Gemm", "MatMul") else None
    )
    product, source = Product(node), rounded.equalised
    if weights is not None and index == 0 and product.groups == 1:
        later_axes = _axes_after(product.weight_axes[0], weights)
        constants.multiply(node, 1, np.reciprocal(Divisors(rounded.equalising, later_axes).values))
        source = rounded.activation
    if source.dtype is not present_inputs(node)[index].dtype:
        return
    node.replace_input_with(index, source)
    for scaling in node.outputs[0].consumers() if rounded.peaks else ():
        if op_of(scaling) == "Mul" and scaling.inputs[1] is rounded.peaks:
            scaling.op_type = "Identity"
            scaling.resize_inputs(1)


def _axes_after(axis: int, tensor: ir.TensorProtocol) -> int:
    rank = max(len(tensor.shape), 1)
    return rank - 1 - axis % rank
