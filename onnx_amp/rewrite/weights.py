"""Converts and scales constants. Large ones are done a piece at a time, when they are written."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.casting import cast_flat
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.packed import Packed
from onnx_amp.graph.tensors import STREAMED_BYTES, Bytes, StreamedTensor
from onnx_amp.graph.walk import graph_of, name_of, present_inputs, remove_if_unused
from onnx_amp.rewrite.editor import Editor, redirect


def converted(tensor: ir.TensorProtocol, dtype: ir.DataType, factor: float = 1.0) -> ir.TensorProtocol:
    """Returns `tensor * factor`, rounded to nearest. A value out of range becomes infinite; nothing is clamped."""
    source = tensor.dtype

    def convert(array: NDArray[Any]) -> NDArray[Any]:
        return cast_flat(array if factor == 1 else array * array.dtype.type(factor), source, dtype)

    if type(tensor) is not StreamedTensor:
        array = tensor.numpy()
        return ir.Tensor(
            convert(array.ravel()).reshape(array.shape),
            dtype,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    def read(start: int, stop: int) -> Bytes:
        first, last = (int(offset // dtype.itemsize * source.itemsize) for offset in (start, stop))
        return convert(tensor.read(first, last).view(source.numpy())).view(np.uint8)

    return StreamedTensor(read, tensor, dtype)


def unpack(editor: Editor, packed: Packed) -> None:
    """Replaces packed weights by the floats that they stand for."""
    [result], parts = packed.node.outputs, present_inputs(packed.node)
    if result.dtype and not result.is_graph_output():
        redirect(result.uses(), editor.initializer(packed.unpacked(result.dtype), name_of(result), graph_of(result)))
        for value in dict.fromkeys([result, *parts]):
            remove_if_unused(value)


def share_integer_constants(model: ir.Model) -> None:
    """Replaces the main graph's Constant nodes of a few integers by one initializer for each content.

    They are often half of an exported graph's nodes, and a search copies and loads that graph many times.
    """
    shared: dict[object, ir.Value] = {}
    for node in [node for node in model.graph if op_of(node) == "Constant" and not node.outputs[0].is_graph_output()]:
        old, tensor = node.outputs[0], constant_of(node.outputs[0])
        if tensor is not None and tensor.dtype is ir.DataType.INT64 and tensor.nbytes < STREAMED_BYTES:
            if (key := (tuple(tensor.shape), tensor.tobytes())) not in shared:
                shared[key] = ir.val(old.name, const_value=ir.Tensor(tensor.numpy()))
                model.graph.register_initializer(shared[key])
            old.replace_all_uses_with(shared[key])
            model.graph.remove(node)


def replace_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Stores `tensor` where the value's content was: in an initializer, or in a Constant node."""
    if producer := value.producer():
        producer.attributes.clear()
        producer.attributes.add(ir.AttrTensor("value", tensor))
    else:
        value.const_value = tensor
