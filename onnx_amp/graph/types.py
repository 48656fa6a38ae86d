"""Finds the type of every value afresh, because what exporters and graph editors declare is often stale."""

from contextlib import suppress
from copy import deepcopy
from itertools import zip_longest

import onnx
import onnx_ir as ir

from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.signatures import is_standard, signature_of
from onnx_amp.graph.walk import all_nodes, all_values, proto_graphs, subgraphs

_DECLARED = "onnx_amp.declared"


def inferred(model: onnx.ModelProto, *, data_prop: bool = False) -> onnx.ModelProto:
    """Returns a copy with as many types and shapes as ONNX can find."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_shapes(model, data_prop=data_prop)
    return model


def refresh_types(model: onnx.ModelProto, *, keeps_false_sizes: bool = False) -> tuple[onnx.ModelProto, set[str]]:
    """Returns a copy with inferred types in place of declared ones, and the names of the values that were declared."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    declared: set[str] = set()
    for graph in proto_graphs(model):
        if not graph.value_info:
            continue
        # Nothing but a declaration can tell the type of a custom operator's result.
        opaque = {name for node in graph.node if not is_standard(node, opsets) for name in node.output}
        weights = {tensor.name for tensor in graph.initializer}
        for position in reversed(range(len(graph.value_info))):
            info = graph.value_info[position]
            if info.name in weights:  # a weight has its own type
                del graph.value_info[position]
                continue
            declared.add(info.name)
            if info.name not in opaque:
                info.ClearField("type")
    typed = inferred(model)
    if not keeps_false_sizes:
        _clear_false_sizes(typed, model)
    # The interface stays as declared: inference would rename or fix its dynamic dimensions.
    for result, original in zip(typed.graph.output, model.graph.output, strict=True):
        if original.type.tensor_type.HasField("shape") or original.type.HasField("sequence_type"):
            result.type.CopyFrom(original.type)
    return typed, declared


def _clear_false_sizes(typed: onnx.ModelProto, model: onnx.ModelProto) -> None:
    """Clears each size in `typed` that inference computed from a -1 or a 0 that stands for a dynamic size in `model`.

    ONNX finds 16 elements in [-1, -1, 16]. A negative result stays, since every reader takes that as dynamic.
    """
    if typed is model or not _placeholders(model):
        return
    neutral = deepcopy(model)
    for size in _placeholders(neutral):
        size.Clear()
    for graph, other in zip(proto_graphs(typed), proto_graphs(inferred(neutral)), strict=True):
        true_sizes = {info.name: _sizes(info) for info in _declarations(other)}
        fed = {info.name for info in graph.input} if graph is typed.graph else set()
        for info in (info for info in _declarations(graph) if info.name not in fed):
            for size, true_size in zip_longest(_sizes(info), true_sizes.get(info.name, [])[: len(_sizes(info))]):
                if size.HasField("dim_value") and size.dim_value >= 0 and size != true_size:
                    size.ClearField("dim_value")


def _placeholders(model: onnx.ModelProto) -> list[onnx.TensorShapeProto.Dimension]:
    sizes = (size for graph in proto_graphs(model) for info in _declarations(graph) for size in _sizes(info))
    return [size for size in sizes if size.dim_value <= 0 and size.HasField("dim_value")]


def _declarations(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [*graph.input, *graph.output, *graph.value_info]


def _sizes(info: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(info.type.tensor_type.shape.dim)


def complete_types(model: ir.Model, declared: set[str]) -> None:
    """Carries types past the operators that ONNX cannot see through, by the schemas' type variables."""
    nodes = all_nodes(model.graph)
    values = all_values(model.graph, nodes)
    for value in values:
        if value.name in declared:
            value.meta[_DECLARED] = True
    untyped = [value for value in values if value.type is None]
    touched = {node for value in untyped for node in (value.producer(), *value.consumers())}
    open_nodes = [node for node in nodes if node in touched]
    for node in *open_nodes, *reversed(open_nodes), *open_nodes:
        _bind_variables(node, model)


def forget_inferred_types(model: ir.Model) -> None:
    """Prepares for saving.

    Only the values that the source declared, and the results of custom operators, keep types.
    """
    for node in all_nodes(model.graph):
        if not node.domain and is_standard(node, model.opset_imports):
            for value in node.outputs:
                if not (value.is_graph_output() or _DECLARED in value.meta):
                    value.type = value.shape = None


def return_only(model: ir.Model, values: list[ir.Value]) -> None:
    """Makes these the model's outputs, ready to run. Their inferred shapes may be wrong, so they declare none."""
    model.graph.outputs[:] = values
    for value in values:
        value.shape = value.shape if value.is_graph_input() else None
    forget_inferred_types(model)


def _bind_variables(node: ir.Node, model: ir.Model) -> None:
    signature = signature_of(node, model.opset_imports)
    if signature is None:
        return
    if op_of(node) in ("If", "Loop", "Scan"):
        for body in subgraphs(node):
            for outer, inner in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                outer.type = outer.type or inner.type
        return
    slots = [(value, signature.input(index)) for index, value in enumerate(node.inputs) if value is not None]
    slots += [(value, signature.output(index)) for index, value in enumerate(node.outputs) if value.name]
    bound = {parameter.variable: dtype for value, parameter in slots if (dtype := tensor_dtype(value))}
    if op_of(node) == "Cast":
        bound[signature.output(0).variable] = ir.DataType(node.attributes.get_int("to", 0))
    for value, parameter in slots:
        only = next(iter(parameter.dtypes)) if len(parameter.dtypes) == 1 else None
        if value.type is None and (dtype := bound.get(parameter.variable, only)):
            value.type = ir.TensorType(dtype)
