"""Puts Quantize and Dequantize nodes before the nodes that a plan quantises, as TensorRT wants them."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import LEAST_TOKEN_PEAK, Granularity, Scheme
from onnx_amp.graph.constants import constant_behind
from onnx_amp.graph.dtypes import dtype_of
from onnx_amp.graph.eight_bit import Layer, powers_of_two
from onnx_amp.graph.walk import graph_of, remove_unused_copies
from onnx_amp.rewrite.accumulators import add_bias_apart
from onnx_amp.rewrite.editor import Editor
from onnx_amp.rewrite.equalise import Divisors, Equalised, divided

_FP16 = ir.DataType.FLOAT16


def correct_bias(editor: Editor, layer: Layer, quantisation: Quantisation, equalised: Equalised) -> None:
    if quantisation.offsets:
        offsets = np.array(quantisation.offsets, np.float32)
        _subtract_from_bias(editor, layer, offsets / powers_of_two(equalised.results.get(layer.node, (0,))))


def quantise_activations(editor: Editor, nodes: Mapping[ir.Node, Quantisation], equalised: Equalised) -> None:
    """Rounds the activations once they are FP16. The readers of one tensor share that work."""
    rounded = cache(partial(_rounded, editor))
    for node, quantisation in nodes.items():
        if quantisation.activation is None:
            continue
        value, divisors = node.inputs[quantisation.operand], equalised.undivided.get(node)
        graph = graph_of(node.outputs[0])
        restored, peaks = rounded(value, graph, quantisation.activation, quantisation.scale, divisors)
        node.replace_input_with(quantisation.operand, restored)
        if peaks is not None:
            add_bias_apart(editor, node)
            result = node.outputs[0]
            readers = result.uses()
            editor.interpose(result, editor.derive("Mul", [result, peaks], "rescaled", _FP16), readers, "of_unit")


def _rounded(
    editor: Editor, value: ir.Value, graph: ir.Graph, scheme: Scheme, scale: float | None, divisors: Divisors | None
) -> tuple[ir.Value, ir.Value | None]:
    """Returns what a layer in `graph` reads, and the peaks that its result must be multiplied by, if any."""
    name, peaks = value.name, None
    if value.graph is not graph:  # TensorRT makes an 8-bit product only of an activation that is rounded in its branch.
        graph.insert_before(graph[0], copy := editor.node("Identity", [value], f"{name}_inside", _FP16))
        value = copy.outputs[0]
    if divisors:
        value = divided(editor, value, divisors)
    if scheme.granularity is Granularity.TOKEN:
        peaks = _token_peaks(editor, value)
        value = editor.derive("Div", [value, peaks], "unit", _FP16, after=peaks)
    step = editor.scalar(scale or scheme.token_scale, f"{name}_scale", graph, _FP16)
    zero = editor.scalar(0, f"{name}_zero", graph, dtype_of(scheme))
    stored = editor.derive("QuantizeLinear", [value, step, zero], scheme.name, dtype_of(scheme))
    return editor.derive("DequantizeLinear", [stored, step, zero], "restored", _FP16), peaks


def _token_peaks(editor: Editor, value: ir.Value) -> ir.Value:
    """Returns each token's peak. A matrix product is linear in each token, so (x / peak) w * peak is x w."""
    graph = graph_of(value)
    last_axis = editor.initializer(ir.Tensor(np.array([-1], np.int64)), f"{value.name}_channels", graph)
    least = editor.scalar(LEAST_TOKEN_PEAK, f"{value.name}_least_peak", graph, _FP16)
    largest = editor.derive("ReduceMax", [editor.derive("Abs", [value], "size", _FP16), last_axis], "max", _FP16)
    return editor.derive("Max", [largest, least], "peak", _FP16)


def _subtract_from_bias(editor: Editor, layer: Layer, offsets: np.ndarray) -> None:
    assert layer.bias is not None
    node, index = layer.bias
    node.resize_inputs(max(len(node.inputs), index + 1))
    old = node.inputs[index]
    bias = offsets if (tensor := constant_behind(old)) is None else offsets + tensor.numpy()
    name = f"{old.name if old else node.name}_corrected"
    node.replace_input_with(index, editor.initializer(ir.Tensor(bias), name, graph_of(node.outputs[0])))
    if old:
        remove_unused_copies(old)
