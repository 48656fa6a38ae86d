"""Merges a BatchNormalization into the layer before it."""

import numpy as np
import onnx_ir as ir

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.names import Names
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import all_nodes, all_values, present_inputs, remove_if_unused


def batchnorms(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model.graph) if op_of(node) == "BatchNormalization"]


def fold_batchnorms(model: ir.Model) -> int:
    """Folds each BatchNorm that is the only reader of an FP32 Conv, ConvTranspose or Gemm. Returns their number."""
    names, folded = Names(all_values(model.graph)), 0
    for norm in batchnorms(model):
        if layer := _layer_before(norm):
            _fold(layer, norm, names)
            folded += 1
    return folded


def _layer_before(norm: ir.Node) -> ir.Node | None:
    source, *parameters = present_inputs(norm)
    layer = source.producer()
    if layer is None or op_of(layer) not in ("Conv", "ConvTranspose", "Gemm") or layer.graph is not norm.graph:
        return None
    constants = [constant_of(value) for value in (*parameters, *present_inputs(layer)[1:])]
    is_fixed = all(each is not None and each.dtype is FLOAT for each in constants)
    is_alone = len(source.uses()) == 1 and not source.is_graph_output() and not any(v.uses() for v in norm.outputs[1:])
    return layer if is_fixed and is_alone and norm.attributes.get_int("spatial") != 0 else None


def _fold(layer: ir.Node, norm: ir.Node, names: Names) -> None:
    """Rewrites (w x + b - mean) * factor + shift as (w * factor) x + ((b - mean) * factor + shift)."""
    replaced, graph = [*present_inputs(layer)[1:], *present_inputs(norm)[1:]], layer.graph
    assert isinstance(graph, ir.Graph)
    weights, *bias, gain, shift, mean, variance = (
        tensor.numpy() for v in replaced if (tensor := constant_of(v)) is not None
    )
    product = Product(layer)
    factor = gain / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
    offset = (sum(bias) * np.float32(product.beta) - mean) * factor + shift
    layer.attributes.pop("beta", None)
    if op_of(layer) == "ConvTranspose":  # [inputs, outputs of a group, ...]
        factor = np.repeat(factor.reshape(product.groups, -1), len(weights) // product.groups, 0)
    elif product.weight_axes[1] == -1:  # [inputs, outputs]
        factor = factor[None]
    weights = weights * factor.reshape(*factor.shape, *[1] * (weights.ndim - factor.ndim))

    layer.resize_inputs(3)
    for index, (part, array) in enumerate({"weights": weights, "bias": offset}.items(), 1):
        tensor, name = ir.Tensor(array.astype(np.float32, copy=False)), names.fresh(f"{replaced[0].name}_folded_{part}")
        value = ir.Value(name=name, type=ir.TensorType(FLOAT), shape=ir.Shape(array.shape), const_value=tensor)
        graph.register_initializer(value)
        layer.replace_input_with(index, value)
    result, old = layer.outputs[0], norm.outputs[0]
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(norm, safe=True)
    result.name, result.shape = old.name, old.shape
    for value in dict.fromkeys(replaced):
        remove_if_unused(value)
