"""Stores a layer's weights in a scheme, behind a DequantizeLinear."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.formats.plan import Decision, Plan
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.dtypes import FLOAT, dtype_of
from onnx_amp.graph.eight_bit import Layer, WeightArray, layer_or_table_of
from onnx_amp.graph.tensors import computed
from onnx_amp.graph.walk import graph_of, name_of, present_inputs, remove_unused_copies
from onnx_amp.rewrite.accumulators import add_bias_apart
from onnx_amp.rewrite.editor import Editor, Writer

_FP16 = ir.DataType.FLOAT16


class Codes(NamedTuple):
    """Holds a layer's rounded weights, after any rescaling."""

    steps: Callable[[], NDArray[Any]]
    """This reads them as multiples of their scales, with the outputs first and then the inputs."""
    scales: NDArray[Any]
    """There is one in all, one for each output, or one for each block as [outputs, blocks]."""


Blocks = Mapping[str, Codes]
"""Weights in blocks are rounded by what the samples show, so they do not follow from a plan. They go by layer."""


def codes_for(layer: Layer, scheme: Scheme, decision: Decision, blocks: Blocks) -> Codes:
    if scheme.granularity is Granularity.BLOCK:
        return blocks[name_of(layer.node)]
    shifts = [-decision.weight_shift]
    scales = scheme.scales(layer.equalised(shifts))
    return Codes(lambda: scheme.stored(layer.equalised(shifts), scales), scales)


def restored(layer: Layer, codes: Codes, decision: Decision) -> WeightArray:
    """Returns the weights that the layer computes with, as the source has them."""
    scales = np.ldexp(codes.scales.astype(np.float32), decision.weight_shift).reshape(-1, 1)
    return layer.in_own_layout(codes.steps().astype(np.float32, order="C").reshape(len(scales), -1) * scales)


def with_restored_weights(source: ir.Model, plan: Plan, blocks: Blocks) -> ir.Model:
    """Returns a copy of the source whose packed layers hold the floats that they will compute with."""
    editor = Editor(source.clone())
    for node in editor.nodes:
        decision = plan.nodes[name_of(node)]
        if (scheme := decision.packing) and (layer := layer_or_table_of(node)):
            codes, old = codes_for(layer, scheme, decision, blocks), present_inputs(node)[layer.place]
            weights = computed(partial(restored, layer, codes, decision), FLOAT, layer.weights.shape.numpy())
            node.replace_input_with(layer.place, editor.initializer(weights, name_of(old), graph_of(layer.source[0])))
            remove_unused_copies(old)
    return editor.model


class Packer:
    """Stores each tensor of weights once, however many layers read it.

    That goes for a table too, and for the last layer that holds a copy of it, as exporters often leave one.
    """

    def __init__(self, editor: Editor, decisions: Mapping[ir.Node, Decision], blocks: Blocks) -> None:
        self._editor, self._decisions, self._blocks = editor, decisions, blocks
        self._stored: dict[object, tuple[ir.Value, int]] = {}
        """This has each tensor of codes, with the axis of its outputs."""
        self._restored: dict[object, ir.Value] = {}
        self._padded: list[Layer] = []
        given = {node: each.quantisation.weights for node, each in decisions.items() if each.quantisation}
        self._schemes = {node: scheme for node, scheme in given.items() if scheme}
        self.layers = sorted(filter(None, map(layer_or_table_of, self._schemes)), key=lambda layer: not layer.is_table)
        """They must be packed in this order, so that a layer can read the table that it copies."""
        self._table_shapes = {(each.outputs, each.inputs) for each in self.layers if each.is_table}
        self._product_shapes = {(each.outputs, each.inputs) for each in self.layers if not each.is_table}

    def pack(self, layer: Layer) -> None:
        decision, shape = self._decisions[layer.node], (layer.outputs, layer.inputs)
        # TensorRT unpacks weights inside a product only if it has an even number of outputs.
        padding = layer.outputs % 2 if decision.packing and shape in self._product_shapes else 0
        if padding and not layer.is_table:
            self._padded.append(layer)
        old, scheme = present_inputs(layer.node)[layer.place], self._schemes[layer.node]
        key = layer.source, layer.output_axis, scheme, decision.weight_shift, padding
        if key not in self._restored:
            codes = codes_for(layer, scheme, decision, self._blocks)
            content = (shape, hashlib.sha256(codes.steps().tobytes()).digest()) if shape in self._table_shapes else key
            self._restored[key] = self._restore(layer, scheme, codes, padding, (content, graph_of(layer.source[0])))
        layer.node.replace_input_with(layer.place, self._restored[key])
        remove_unused_copies(old)

    def drop_padding(self) -> None:
        """Cuts the added output off each product, once it is FP16."""
        for layer in self._padded:
            add_bias_apart(self._editor, layer.node)
            result, write = layer.node.outputs[0], Writer(self._editor, layer.node, is_after=True)
            readers, span = result.uses(), (np.array([each]) for each in (0, layer.outputs, -1))
            self._editor.interpose(result, write("Slice", result, *span, dtype=_FP16), readers, "padded")

    def _restore(self, layer: Layer, scheme: Scheme, codes: Codes, padding: int, content: object) -> ir.Value:
        """Returns the weights as a DequantizeLinear gives them. TensorRT wants that in the graph with the bytes."""
        editor, graph, name = self._editor, graph_of(layer.source[0]), present_inputs(layer.node)[layer.place].name

        def padded(array: NDArray[Any], axis: int) -> NDArray[Any]:
            return np.concatenate([array, array.take([-1], axis)], axis) if padding and array.ndim else array

        shape, dtype, scales = list(layer.weights.shape.numpy()), dtype_of(scheme), padded(codes.scales, 0)
        shape[layer.output_axis] += padding
        if content not in self._stored:
            steps = computed(lambda: padded(layer.in_own_layout(codes.steps()), layer.output_axis), dtype, shape)
            self._stored[content] = editor.initializer(steps, f"{name}_{scheme.name}", graph), layer.output_axis
        stored, axis = self._stored[content]
        form, arrays = {"axis": axis}, {"scales": scales, "zeros": np.zeros(scales.shape, dtype.numpy())}
        if scheme.granularity is Granularity.BLOCK:
            form = {"axis": 1 - axis, "block_size": scheme.block_for(layer.inputs)}
            arrays = {"scales": np.ascontiguousarray(scales.T if axis else scales)}
        inputs = [editor.initializer(ir.Tensor(array), f"{name}_{part}", graph) for part, array in arrays.items()]
        restoring = editor.node("DequantizeLinear", [stored, *inputs], f"{name}_restored", _FP16, **form)
        restoring.outputs[0].shape = stored.shape
        graph.insert_before(layer.node if layer.node.graph is graph else graph[0], restoring)
        [result] = restoring.outputs
        return result if axis == layer.output_axis else editor.derive("Transpose", [result], "transposed", _FP16)
