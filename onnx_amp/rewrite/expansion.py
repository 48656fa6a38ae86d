"""Writes out the 16-bit operators that store values inside themselves, so that the emulator rounds those too.

Other operators need none of this. Their kernels keep a sum or a statistic in FP32, and round only the result.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_amp.graph.composite import is_unmeasurable, reduction_of
from onnx_amp.graph.dtypes import LOW_DTYPES, tensor_dtype
from onnx_amp.graph.eight_bit import scheme_of_product
from onnx_amp.graph.functions import inline_functions
from onnx_amp.graph.names import make_names_unique
from onnx_amp.graph.ops import RECURRENT_OPS, op_of
from onnx_amp.graph.packed import Packed
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import all_nodes, graph_of, name_of
from onnx_amp.rewrite.editor import Editor, Writer
from onnx_amp.rewrite.fused import WRITTEN_OUT, write_out
from onnx_amp.rewrite.weights import unpack

_DOMAIN = "onnx_amp.definitions"
_INT64 = ir.DataType.INT64


def expanded(model: ir.Model) -> ir.Model:
    """Returns a prepared model with those operators written out. The model that is given is used up."""
    nodes = _low_nodes(model)
    if defined := [node for node in nodes if _is_defined_in_16_bits(node)]:
        model = _with_definitions(model, defined)
        nodes = _low_nodes(model)
    editor = cache(partial(Editor, model))  # Most models have no such operator, and need none.
    for node in nodes:
        op = op_of(node)
        if op == "CumSum" or reduction_of(node) == "add":
            _round_terms_of(editor(), node)
        elif op == "ReduceL2":
            _store_squares_of(editor(), node)
        elif op in RECURRENT_OPS and not is_unmeasurable(node, model.opset_imports[""]):
            _unroll(editor(), node)
        elif (packed := Packed.of(node)) and not any(map(scheme_of_product, node.successors())):
            unpack(editor(), packed)  # That is only quicker than doing so in every run.
        elif op in WRITTEN_OUT and not is_unmeasurable(node, model.opset_imports.setdefault("", 18)):
            write_out(editor(), node, _dtype(node))
    return model


def unmeasured(model: ir.Model) -> list[str]:
    """Returns the 16-bit op types that the emulator computes in FP32 inside, although a kernel may not."""
    opset = model.opset_imports.get("", 0)
    return sorted({op_of(node) for node in _low_nodes(model) if is_unmeasurable(node, opset)})


def _low_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model.graph) if any(tensor_dtype(each) in LOW_DTYPES for each in node.outputs)]


def _is_defined_in_16_bits(node: ir.Node) -> bool:
    """Returns whether ONNX's definition of the node has 16-bit steps.

    Attention's scores have the type of its queries, and these norms' statistics have their `stash_type`.
    """
    is_norm = op_of(node) in ("GroupNormalization", "RMSNormalization")
    return op_of(node) == "Attention" or (is_norm and node.attributes.get_int("stash_type") in LOW_DTYPES)


def _with_definitions(model: ir.Model, nodes: list[ir.Node]) -> ir.Model:
    """Replaces each node by the function that ONNX defines it with."""
    opset = model.opset_imports[""]
    for number, node in enumerate(nodes):
        schema: Any = onnx.defs.get_schema(node.op_type, opset)
        types = [ir.serde.serialize_type(each.type) if each and each.type else onnx.TypeProto() for each in node.inputs]
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(
                max(version for version in schema.context_dependent_function_opset_versions if version <= opset),
                ir.serde.serialize_node(node).SerializeToString(),
                [each.SerializeToString() for each in types],
            )
        )
        if not body.node:  # ONNX defines nothing for these settings.
            continue
        # The body defines only the results that the node asks for. Its first result stands in for the others.
        results = zip(body.output, node.outputs, strict=False)
        body.output[:] = [name if value.name else body.output[0] for name, value in results]
        del body.opset_import[:]
        body.opset_import.add(version=opset)
        body.domain, body.name = node.domain, node.op_type = _DOMAIN, f"{node.op_type}_{number}"
        function = ir.serde.deserialize_function(body)
        model.functions[function.identifier()] = function
    inline_functions(model)
    make_names_unique(model)
    return prepare(model).model


def _round_terms_of(editor: Editor, node: ir.Node) -> None:
    """Rounds as total += term does.

    Each term keeps only the digits that its total has room for, and a small one is lost whole.

    A scatter adds in no fixed order, so each of its terms meets the final total. That errs on the strict side.
    """
    place, dtype = 0 if node.op_type == "CumSum" else 2, _dtype(node)
    inputs, name = [value for value in node.inputs if value is not None], name_of(node.outputs[0])
    steps = [editor.node(node.op_type, inputs, f"{name}_total", dtype)]
    steps[0].attributes.update(node.attributes)
    if node.op_type != "CumSum":
        axis = {"axis": node.attributes.get_int("axis", 0)} if node.op_type == "ScatterElements" else {}
        gather = node.op_type.replace("Scatter", "Gather")
        steps.append(editor.node(gather, [steps[0].outputs[0], inputs[1]], f"{name}_totals", dtype, **axis))
    totals = steps[-1].outputs[0]
    steps.append(editor.node("Sub", [totals, inputs[place]], f"{name}_before", dtype))
    steps.append(editor.node("Sub", [totals, steps[-1].outputs[0]], f"{name}_terms", dtype))
    graph_of(node.outputs[0]).insert_before(node, steps)
    node.replace_input_with(place, steps[-1].outputs[0])


def _store_squares_of(editor: Editor, node: ir.Node) -> None:
    """Writes out sqrt(sum(x * x)).

    TensorRT makes a layer of each step, so the sum must fit although its root is small.
    """
    result = node.outputs[0]
    readers = result.uses()
    node.op_type = "ReduceSumSquare"
    editor.interpose(result, editor.derive("Sqrt", [result], "root", _dtype(node)), readers, "squares")


def _unroll(editor: Editor, node: ir.Node) -> None:
    """Runs a recurrent layer a step at a time, since its state is stored in 16 bits after each."""
    graph, dtype = node.graph, _dtype(node)
    assert isinstance(graph, ir.Graph)
    direction = node.attributes.get_string("direction", "forward")
    backwards = {"forward": [0], "reverse": [1]}.get(direction, [0, 1])
    scans = [_scan(editor, node, index, is_backwards) for index, is_backwards in enumerate(backwards)]
    for place, old in enumerate(node.outputs):
        if old.name:
            # A layer gives every step's result and then its states, and a Scan gives them the other way round.
            parts = [scan.outputs[place - 1] for scan in scans]
            joined = editor.node("Concat", parts, f"{old.name}_joined", dtype, axis=int(place == 0))
            graph.insert_before(node, joined)
            editor.interpose(old, joined.outputs[0], old.uses(), "whole")
    graph.remove(node, safe=True)


def _scan(editor: Editor, node: ir.Node, direction: int, is_backwards: int) -> ir.Node:
    """Inserts the Scan for one direction of a recurrent layer, and returns it."""
    graph, dtype, name = node.graph, _dtype(node), name_of(node)
    assert isinstance(graph, ir.Graph)

    sequence, parameters, write = node.inputs[0], dict(enumerate(node.inputs)), Writer(editor, node)
    weights, recurrence, bias, _, *starts, peepholes = [
        write("Gather", value, np.array([direction]), dtype=dtype) if (value := parameters.get(place)) else None
        for place in range(1, 8)
    ]
    assert sequence is not None and recurrence is not None
    batch, width = (
        write("Gather", write("Shape", value, dtype=_INT64), np.array([axis]), dtype=_INT64)
        for value, axis in ((sequence, 1), (recurrence, 2))
    )
    zeros = write("ConstantOfShape", write("Concat", np.array([1]), batch, width, dtype=_INT64, axis=0))
    starts = starts[: 2 if node.op_type == "LSTM" else 1]

    before, after = ([editor.value(f"{name}_{when}", dtype) for _ in starts] for when in ("before", "state"))
    row = editor.value(f"{name}_row", dtype)
    one_step = editor.node("Expand", [row, write.constant([1, 1, 1])], f"{name}_step", dtype)
    settings = {key: each for key, each in node.attributes.items() if key != "direction"}
    if functions := list(node.attributes.get_strings("activations", ())):
        count = {"GRU": 2, "LSTM": 3, "RNN": 1}[node.op_type]
        settings["activations"] = ir.AttrStrings("activations", functions[direction * count :][:count])
    inputs = [one_step.outputs[0], weights, recurrence, bias, None, *before, *filter(None, [peepholes])]
    outputs = [editor.value(f"{name}_unused", dtype), *after]
    cell = ir.Node("", node.op_type, inputs, settings.values(), outputs=outputs, name=f"{after[0].name}_cell")
    copy = editor.node("Identity", after[:1], f"{name}_result", dtype)
    body = ir.Graph([*before, row], [*after, *copy.outputs], nodes=[one_step, cell, copy], name=name)

    attributes = [
        ir.AttrGraph("body", body),
        ir.AttrInt64("num_scan_inputs", 1),
        *(ir.AttrInt64s(f"scan_{end}_directions", [is_backwards]) for end in ("input", "output")),
    ]
    results = [editor.value(f"{name}_scanned", dtype) for _ in body.outputs]
    inputs = [*(start or zeros for start in starts), sequence]
    scan = ir.Node("", "Scan", inputs, attributes, outputs=results, name=f"{results[0].name}_scan")
    graph.insert_before(node, scan)
    return scan


def _dtype(node: ir.Node) -> ir.DataType:
    return next(dtype for value in node.outputs if (dtype := tensor_dtype(value)))
