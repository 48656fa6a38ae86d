"""Turns every 16-bit tensor of a model into FP32. Widening loses nothing, so nothing needs deciding."""

import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.graph.dtypes import FLOAT, LOW_DTYPES, PRECISIONS, retype, tensor_dtype
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, all_values, graph_of
from onnx_amp.rewrite.editor import Editor, redirect
from onnx_amp.rewrite.weights import converted

_TYPE_ATTRIBUTES = {
    "dtype",
    "output_datatype",
    "output_dtype",
    "precision",
    "softmax_precision",
    "stash_type",
    "to",
}


def widen(model: ir.Model, *, keep_interface: bool) -> None:
    """Widens a prepared model in place, and drops the Casts that are left with nothing to do."""
    fed = [value for value in model.graph.inputs if value.dtype in LOW_DTYPES and not value.is_initializer()]
    returned = [value for value in model.graph.outputs if value.dtype in LOW_DTYPES and value.producer()]
    was = _widen_values(model)
    for node in all_nodes(model.graph):
        if _is_idle_cast(node) and (node.inputs[0] in was or node.outputs[0] in was):
            _bypass(node)
    if not keep_interface:
        return
    editor = Editor(model)
    names = {value.name: was[value] for value in returned if value in was}
    for value in [value for value in model.graph.outputs if value.name in names and tensor_dtype(value)]:
        dtype = names[value.name]
        editor.hand_over(value, editor.cast(value, dtype, PRECISIONS[dtype].value), "fp32")
    for value in filter(tensor_dtype, fed):
        readers = value.uses()
        retype(value, was[value])
        redirect(readers, editor.cast(value, FLOAT, "fp32"))


def widened_copy(source: ModelSource) -> ir.Model:
    """Returns any model in FP32 from end to end, ready to run."""
    model = prepare(source).model
    widen(model, keep_interface=False)
    forget_inferred_types(model)
    return model


def widen_under_the_same_names(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Widens in place and removes no tensor, so that each can still be found by name. Returns their earlier types."""
    was = _widen_values(model)
    for node in filter(_is_idle_cast, all_nodes(model.graph)):
        _make_identity(node)
    return was


def _widen_values(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Retypes values, constants and attributes. Returns the type that each changed value had."""
    was = {value: dtype for value in all_values(model.graph) if (dtype := value.dtype) and dtype in LOW_DTYPES}
    for value in was:
        retype(value, FLOAT)
        if value.const_value is not None:
            value.const_value = converted(value.const_value, FLOAT)
    for node in all_nodes(model.graph):
        if op_of(node) == "BitCast" and (node.inputs[0] in was or node.outputs[0] in was):
            raise InputError(
                f"The node '{node.name}' reinterprets 16-bit floats, so it cannot be widened. "
                "Start from the FP32 model."
            )
        for attribute in list(node.attributes.values()):
            _widen_attribute(node, attribute)
    return was


def _is_idle_cast(node: ir.Node) -> bool:
    return op_of(node) == "Cast" and tensor_dtype(node.inputs[0]) is tensor_dtype(node.outputs[0]) is FLOAT


def _make_identity(node: ir.Node) -> None:
    node.op_type = "Identity"
    node.attributes.clear()


def _widen_attribute(node: ir.Node, attribute: ir.Attr) -> None:
    name, content = attribute.name, attribute.value
    if attribute.type is ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and content in LOW_DTYPES:
        node.attributes.add(ir.AttrInt64(name, int(FLOAT)))
    elif attribute.type is ir.AttributeType.TENSOR and content.dtype in LOW_DTYPES:
        node.attributes.add(ir.AttrTensor(name, converted(content, FLOAT)))
    elif attribute.type is ir.AttributeType.TYPE_PROTO and content.type.dtype in LOW_DTYPES:
        holder = ir.Value(type=content.type)
        retype(holder, FLOAT)
        node.attributes.add(ir.AttrTypeProto(name, ir.TypeAndShape(holder.type, content.shape)))


def _bypass(cast: ir.Node) -> None:
    source, result = cast.inputs[0], cast.outputs[0]
    assert source is not None
    graph = graph_of(result)
    if result.is_graph_output():
        if source.is_graph_output() or source.producer() is None or source.graph is not graph:
            _make_identity(cast)  # an output needs a name, and so a node, of its own
            return
        source.name, source.shape, source.doc_string = result.name, result.shape, result.doc_string
        source.metadata_props.update(result.metadata_props)
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    graph.remove(cast, safe=True)
