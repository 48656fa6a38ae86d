"""Applies a plan, in these steps. Each says why it has its place.

1. Drop the NaN guards that never fire, so that no later step edits them.
2. Equalise channels, while the convolutions around them are still neighbours.
3. Rescale products and guard FP32 nodes, in FP32. The nodes that this adds need their types from step 5.
4. Quantise weights, while they are still FP32, so that they are rounded once.
5. Give every tensor its type, with one Cast for each value and type.
6. Ask for FP32 accumulators, with Casts that step 5 would have undone.
7. Quantise activations, which are FP16 by now.
8. Mend what TensorRT cannot read. That is exact, and changes nodes that the plan knows, so it comes last.

A plan with `weights_only` narrows the weights in place of steps 5 to 8.
"""

from collections import defaultdict

import onnx_ir as ir

from onnx_amp.formats.plan import Decision, Plan
from onnx_amp.graph.constants import constant_of, fill_of
from onnx_amp.graph.dtypes import DTYPES, FLOAT, LOW_DTYPES, PRECISIONS, is_float, retype, tensor_dtype
from onnx_amp.graph.ops import SHAPE_OPS, op_of
from onnx_amp.graph.signatures import slots_for
from onnx_amp.graph.walk import (
    all_nodes,
    all_values,
    graph_of,
    name_of,
    present_inputs,
    remove_if_unused,
    subgraphs,
    through_branches,
)
from onnx_amp.options.choices import Target
from onnx_amp.rewrite.accumulators import widen_accumulator
from onnx_amp.rewrite.editor import Editor, Use, redirect, replace_output
from onnx_amp.rewrite.equalise import equalise
from onnx_amp.rewrite.guards import guard
from onnx_amp.rewrite.pack import Blocks, Packer
from onnx_amp.rewrite.quantise import correct_bias, quantise_activations
from onnx_amp.rewrite.readable import make_readable
from onnx_amp.rewrite.rescale import Scaled, rescale
from onnx_amp.rewrite.weights import converted, replace_constant

_WORTH_COPYING = 1024  # elements. A larger constant that is needed in two types is stored once and cast.


def apply_plan(model: ir.Model, plan: Plan, blocks: Blocks | None = None) -> None:
    """Rewrites a prepared model in place. The plan is taken to be legal for it."""
    if any(decision.dropped for decision in plan.nodes.values()):
        _drop_guards([node for node in all_nodes(model.graph) if plan.nodes[name_of(node)].dropped])
    editor = Editor(model)
    decisions = {node: plan.nodes[name_of(node)] for node in editor.nodes}
    quantised = {node: decision.quantisation for node, decision in decisions.items() if decision.quantisation}
    equalised = equalise(editor, {node: decisions[node].equalising for node in quantised})
    decisions |= _rescale_and_guard(editor, decisions)
    packer = Packer(editor, decisions, blocks or {})
    for layer in packer.layers:
        correct_bias(editor, layer, quantised[layer.node], equalised)
        packer.pack(layer)
    made, read = _planned_types(model, decisions)
    if plan.weights_only:
        _store_weights_low(editor, read)
        return
    _give_types(editor, plan, made, read)
    packer.drop_padding()
    for node in (node for node, decision in decisions.items() if decision.fp32_accumulator):
        widen_accumulator(editor, node)
    quantise_activations(editor, quantised, equalised)
    if plan.target.covers(Target.TENSORRT):
        make_readable(editor)


def _rescale_and_guard(editor: Editor, decisions: dict[ir.Node, Decision]) -> dict[ir.Node, Decision]:
    """Returns the guards that it adds, each with the decision of the node that it guards."""
    guards: dict[ir.Node, Decision] = {}
    scaled: Scaled = {}
    for node, decision in decisions.items():
        if decision.shifts and decision.is_low:
            rescale(editor, node, decision, scaled)
        if decision.guard and not decision.is_low:
            guards |= dict.fromkeys(guard(editor, node), decision)
    return guards


def _planned_types(
    model: ir.Model, decisions: dict[ir.Node, Decision]
) -> tuple[dict[ir.Value, ir.DataType], dict[Use, ir.DataType]]:
    """Returns the type that each result is made in, and that each operand is read in, for the nodes that change."""
    made: dict[ir.Value, ir.DataType] = {}
    read: dict[Use, ir.DataType] = {}
    for node, decision in decisions.items():
        dtype = DTYPES[decision.precision] if decision.precision else None
        if dtype and _changes(node, dtype) and (slots := slots_for(node, dtype, model.opset_imports)):
            read.update(((node, index), dtype) for index in slots.inputs)
            made.update((node.outputs[index], dtype) for index in slots.outputs)
    return made, read


def _give_types(editor: Editor, plan: Plan, made: dict[ir.Value, ir.DataType], read: dict[Use, ir.DataType]) -> None:
    """Settles each value that a changed node makes or reads, and each input and output that the plan narrows."""
    low, graph = DTYPES[plan.precision], editor.model.graph
    made = made | {v: low for v in graph.inputs if is_float(v) and plan.narrows(v.name) and not v.is_initializer()}
    returned = {value: low for value in graph.outputs if is_float(value) and plan.narrows(value.name)}
    # A named output takes its type inside the If that returns it, so that no Cast follows the If.
    for value in (each for named in graph.outputs if named.name in plan.io_names for each in through_branches(named)):
        if is_float(value) and (choice := value.producer()) and op_of(choice) == "If":
            made[value] = low
            returned |= {branch.outputs[choice.outputs.index(value)]: low for branch in subgraphs(choice)}
    affected = {*made, *returned, *(node.inputs[index] for node, index in read)}
    for value in [value for value in all_values(graph) if value in affected]:
        _settle(editor, value, made.get(value), read, returned.get(value))


def _drop_guards(nodes: list[ir.Node]) -> None:
    """Replaces where(isnan(p), fill, p) by p."""
    for node in reversed(nodes):
        *others, result = present_inputs(node)
        node.outputs[0].replace_all_uses_with(result)
        graph_of(node.outputs[0]).remove(node, safe=True)
        for fill in (value for value in others if constant_of(value) is not None):
            remove_if_unused(fill)


def _changes(node: ir.Node, dtype: ir.DataType) -> bool:
    dtypes = set(map(tensor_dtype, (*node.inputs, *node.outputs)))
    return not dtypes.isdisjoint(PRECISIONS.keys() - {dtype})


def _settle(
    editor: Editor,
    value: ir.Value,
    made: ir.DataType | None,
    read: dict[Use, ir.DataType],
    returned: ir.DataType | None,
) -> None:
    """Retypes one value, and gives each of its readers the type that it needs."""
    original = tensor_dtype(value)
    assert original is not None
    constant = constant_of(value)
    readers: defaultdict[ir.DataType, list[Use]] = defaultdict(list)
    for node, index in value.uses():
        op = op_of(node)
        if op not in SHAPE_OPS and (op != "Cast" or constant is not None):  # these read any type as it comes
            readers[read.get((node, index), original)].append((node, index))
    returned = (returned or original) if value.is_graph_output() else None
    needed = set(readers) | ({returned} if returned else set())

    stored = made or original
    if constant is not None and len(needed) == 1:
        (stored,) = needed
    if stored is not original:
        _retype_at_source(value, stored, constant)
    narrow = _before_widening(value)
    for dtype in sorted(needed - {stored}):
        suffix = PRECISIONS[dtype].value
        if constant is not None and constant.size <= _WORTH_COPYING and dtype is not returned:
            twin = editor.initializer(converted(constant, dtype), f"{value.name}_{suffix}", graph_of(value))
        elif narrow is not None and narrow.dtype is dtype and dtype is not returned:
            twin = narrow
        else:
            twin = editor.cast(value, dtype, suffix)
        redirect(readers[dtype], twin)
        if dtype is returned and not value.is_graph_input():
            editor.hand_over(value, twin, PRECISIONS[stored].value)
        elif dtype is returned:
            twin.shape = value.shape
            replace_output(value, twin)
    if readers and narrow is not None:
        remove_if_unused(value)


def _before_widening(value: ir.Value) -> ir.Value | None:
    """Returns the 16-bit input of the Cast that made this FP32 value. Narrowing the value would only give it back."""
    producer = value.producer()
    source = producer.inputs[0] if producer and op_of(producer) == "Cast" else None
    return source if tensor_dtype(source) in LOW_DTYPES and value.dtype is FLOAT else None


def _retype_at_source(value: ir.Value, dtype: ir.DataType, constant: ir.TensorProtocol | None) -> None:
    retype(value, dtype)
    producer = value.producer()
    if constant is not None:
        replace_constant(value, converted(constant, dtype))
    elif producer and op_of(producer) == "Cast":
        producer.attributes.add(ir.AttrInt64("to", int(dtype)))
    elif producer and op_of(producer) == "DequantizeLinear":
        producer.attributes.pop("output_dtype", None)  # Its result then has the type of its scales.
    elif producer and op_of(producer) == "ConstantOfShape":
        producer.attributes.add(ir.AttrTensor("value", converted(fill_of(producer), dtype)))


def _store_weights_low(editor: Editor, read: dict[Use, ir.DataType]) -> None:
    """Narrows the constants that only low nodes read, and widens them again before use."""
    for value in all_values(editor.model.graph):
        constant, uses = constant_of(value), value.uses()
        needed = {read.get((node, index), FLOAT) for node, index in uses if op_of(node) not in SHAPE_OPS}
        if constant is None or constant.dtype is not FLOAT or constant.size == 1 or value.is_graph_output():
            continue
        if len(needed) == 1 and FLOAT not in needed:
            _retype_at_source(value, needed.pop(), constant)
            redirect(uses, editor.cast(value, FLOAT, "fp32"))
