"""Exact changes to forms that ONNX allows and TensorRT cannot read."""

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.dataflow import reach
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT, retype, tensor_dtype
from onnx_amp.graph.eight_bit import DEQUANTIZERS, QUANTIZERS
from onnx_amp.graph.ops import MOVEMENT_OPS, SHAPE_OPS, op_of
from onnx_amp.graph.packed import Packed
from onnx_amp.graph.walk import graph_of, name_of, remove_if_unused
from onnx_amp.rewrite.editor import Editor, redirect
from onnx_amp.rewrite.weights import unpack

_UINT8, _INT8 = ir.DataType.UINT8, ir.DataType.INT8
_SIGNED = {_UINT8: _INT8, _INT8: _INT8, ir.DataType.UINT4: ir.DataType.INT4, ir.DataType.INT4: ir.DataType.INT4}
_MIDDLE_OF_A_BYTE = 128


def make_readable(editor: Editor) -> None:
    for node in [node for node in editor.nodes if node.op_type.endswith("uantizeLinear") and node.graph is not None]:
        if (packed := Packed.of(node)) is None:
            _centre_activation(editor, node)
        elif packed.stored.dtype is ir.DataType.INT32:
            unpack(editor, packed)  # TensorRT wants a bias as floats, and quantises it by itself.
        elif packed.stored.dtype in _SIGNED:
            _centre_weights(editor, packed)
    for value in editor.model.graph.inputs:
        if tensor_dtype(value) is _UINT8:
            _cast_first(editor, value)


def _centre_weights(editor: Editor, packed: Packed) -> None:
    """Gives weights a sign, no zero point and scales above zero, if the same numbers can be stored so."""
    signed, scales = _SIGNED[packed.stored.dtype], packed.scales.numpy()
    may_be_negative = signed is not _INT8  # Blocks of 4 bits use that to reach one more step.
    signs = np.sign(np.abs(scales) if may_be_negative else scales).astype(np.float32)
    has_zeros = packed.zeros is not None and packed.zeros.numpy().astype(np.int16).any()
    if packed.stored.dtype is signed and not has_zeros and (signs > 0).all():
        return
    steps = packed.steps() * packed.spread(signs)
    if steps.min(initial=0) >= signed.min and steps.max(initial=0) <= signed.max:
        scales = np.where(signs == 0, 1, signs * scales).astype(scales.dtype)
        _read_instead(editor, packed.node, {0: steps.astype(signed.numpy()), 1: scales})
        if packed.zeros is not None:
            _read_instead(editor, packed.node, {2: np.zeros(scales.shape, signed.numpy())})


def _centre_activation(editor: Editor, rounding: ir.Node) -> None:
    """Turns unsigned bytes around 128 into signed ones around 0, which hold the same numbers."""
    result = rounding.outputs[0]
    nodes = [rounding, *result.consumers()]
    is_pair = op_of(rounding) in QUANTIZERS and all(op_of(node) in DEQUANTIZERS for node in nodes[1:])
    if not is_pair or result.is_graph_output() or tensor_dtype(result) is not _UINT8:
        return
    zeros = [constant_of(node.inputs[2]) if node.inputs[2:] else None for node in nodes]
    if all(each is not None and (each.numpy() == _MIDDLE_OF_A_BYTE).all() for each in zeros):
        for node, zero in zip(nodes, zeros, strict=True):
            _read_instead(editor, node, {2: np.zeros(zero.shape.numpy() if zero else (), np.int8)})
        rounding.attributes.pop("output_dtype", None)
        retype(result, _INT8)


def _cast_first(editor: Editor, image: ir.Value) -> None:
    """Casts a uint8 input before the nodes that only move it, since TensorRT takes unsigned bytes only into a Cast."""

    def moves(node: ir.Node) -> bool:
        is_nearest = op_of(node) == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
        return (is_nearest or op_of(node) in MOVEMENT_OPS) and tensor_dtype(node.outputs[0]) is _UINT8

    movers = reach(filter(moves, image.consumers()), ir.Node.successors, moves)
    moved = {image, *(value for node in movers for value in node.outputs)}
    constants = {
        (node, index): constant_of(value)
        for node in movers
        for index, value in enumerate(node.inputs)
        if value not in moved and tensor_dtype(value) is _UINT8
    }
    ends = {op_of(node) for value in moved for node in value.consumers() if node not in movers}
    is_returned = any(value.is_graph_output() for value in moved - {image})
    if not movers or is_returned or ends - SHAPE_OPS - {"Cast"} or None in constants.values():
        return
    redirect([use for use in image.uses() if use.node in movers], editor.cast(image, FLOAT, "fp32"))
    for value in moved - {image}:
        retype(value, FLOAT)
    for (node, index), constant in constants.items():
        assert constant is not None
        _read_instead(editor, node, {index: constant.numpy().astype(np.float32)})


def _read_instead(editor: Editor, node: ir.Node, arrays: dict[int, np.ndarray]) -> None:
    for index, array in arrays.items():
        old = node.inputs[index]
        assert old is not None
        node.replace_input_with(index, editor.initializer(ir.Tensor(array), name_of(old), graph_of(old)))
        remove_if_unused(old)
