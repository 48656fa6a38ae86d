"""Puts Quantize and Dequantize nodes before the nodes that a plan quantises, as TensorRT wants them."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import dtype_of
from onnx_amp.graph.eight_bit import Layer, layer_of
from onnx_amp.graph.walk import graph_of, remove_if_unused
from onnx_amp.rewrite.editor import Editor

_FP16 = ir.DataType.FLOAT16


def quantise_weights(editor: Editor, nodes: Mapping[ir.Node, Quantisation]) -> None:
    """Stores the weights while they are still FP32, so that they are rounded once."""
    for node, quantisation in nodes.items():
        if quantisation.weights and (layer := layer_of(node)):
            if quantisation.offsets:
                _correct_bias(editor, layer, np.array(quantisation.offsets, np.float32))
            _store_weights(editor, layer, quantisation.weights, quantisation.smoothing)


def quantise_activations(editor: Editor, nodes: Mapping[ir.Node, Quantisation]) -> None:
    """Rounds the activations once they are FP16. The readers of one tensor share a pair."""
    pairs: dict[object, ir.Value] = {}
    for node, quantisation in nodes.items():
        value, scheme = node.inputs[quantisation.operand], quantisation.activation
        if scheme is None:
            continue
        assert value is not None and quantisation.scale is not None
        if (key := (value, scheme, quantisation.scale, quantisation.smoothing)) not in pairs:
            graph, name = graph_of(value), value.name
            if quantisation.smoothing:
                factors = np.ldexp(np.float16(1), -np.array(quantisation.smoothing))
                smoothing = editor.initializer(ir.Tensor(factors), f"{name}_smoothing", graph)
                value = editor.derive("Mul", [value, smoothing], "smoothed", _FP16)
            scale = editor.scalar(quantisation.scale, f"{name}_scale", graph, _FP16)
            zero = editor.scalar(0, f"{name}_zero", graph, dtype_of(scheme))
            stored = editor.derive("QuantizeLinear", [value, scale, zero], scheme.name, dtype_of(scheme))
            pairs[key] = editor.derive("DequantizeLinear", [stored, scale, zero], "restored", _FP16)
        node.replace_input_with(quantisation.operand, pairs[key])


def _store_weights(editor: Editor, layer: Layer, scheme: Scheme, smoothing: Sequence[int]) -> None:
    node, old = layer.node, layer.node.inputs[1]
    assert old is not None
    scales, dtype = scheme.scales(layer.smoothed(smoothing)), dtype_of(scheme)

    def rounded() -> ir.TensorProtocol:
        return ir.Tensor(layer.in_own_layout(scheme.stored(layer.smoothed(smoothing), scales)))

    parts: dict[str, ir.TensorProtocol] = {
        scheme.name: ir.LazyTensor(rounded, dtype, ir.Shape(layer.weights.shape.numpy())),
        "scales": ir.Tensor(scales),
        "zeros": ir.Tensor(np.zeros(scales.shape, dtype.numpy())),
    }
    graph = graph_of(node.outputs[0])
    inputs = [editor.initializer(tensor, f"{old.name}_{part}", graph) for part, tensor in parts.items()]
    restoring = editor.node("DequantizeLinear", inputs, f"{old.name}_restored", _FP16, axis=layer.output_axis)
    restoring.outputs[0].shape = inputs[0].shape
    graph.insert_before(node, restoring)
    node.replace_input_with(1, restoring.outputs[0])
    remove_if_unused(old)


def _correct_bias(editor: Editor, layer: Layer, offsets: np.ndarray) -> None:
    assert layer.bias is not None
    node, index = layer.bias
    node.resize_inputs(max(len(node.inputs), index + 1))
    old = node.inputs[index]
    bias = offsets if (tensor := constant_of(old)) is None else offsets + tensor.numpy()
    name = f"{old.name if old else node.name}_corrected"
    node.replace_input_with(index, editor.initializer(ir.Tensor(bias), name, graph_of(node.outputs[0])))
    if old:
        remove_if_unused(old)
