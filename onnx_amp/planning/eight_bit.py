"""Finds where an FP16 plan can step down to a scheme, by TensorRT's rules for explicit quantisation."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.channels import region_of
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.formats.plan import Decision, Plan, Quantisation, Rule
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.eight_bit import Layer, layer_of, layer_or_table_of, why_no_layer
from onnx_amp.graph.ops import BROADCASTING_OPS, COPYING_OPS, MAC_OPS, RANDOM_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import all_graphs, graph_of, name_of, nodes_inside, values_read
from onnx_amp.options.choices import Precision, Target

_LARGEST_SHIFT = 14  # FP16 holds this power of two and its reciprocal as normal numbers.
_FEWEST_CHANNELS = 16
_FUSED_INTO_A_LAYER = BROADCASTING_OPS | ops(
    "Clip Concat Erf Gelu HardSigmoid HardSwish Identity LeakyRelu MaxPool Mish Relu Sigmoid Tanh"
)


class Quantiser(NamedTuple):
    """Holds all that a plan says of one layer in 8 bits."""

    quantisation: Quantisation
    equalising: tuple[int, ...] = ()


def quantisable(flow: Dataflow, plan: Plan, scheme: Scheme) -> tuple[list[Layer], dict[str, str]]:
    """Returns the layers that can step down, and by name why each other FP16 product cannot."""
    in_loops = {inner for loop in flow.of_type(["Loop", "Scan"]) for inner in nodes_inside(loop)}
    layers, reasons, varying = [], {}, _varying(flow)
    for node in flow.nodes:
        decision = plan.nodes[name_of(node)]
        is_table = scheme.is_for_weights and plan.target is Target.TENSORRT and flow.is_embedding(node)
        if not (decision.op in MAC_OPS or is_table) or decision.precision is not Precision.FP16:
            continue
        layer = layer_or_table_of(node)
        why = None if is_table else why_no_layer(node)
        if node in in_loops:
            why = "it is inside a loop"
        if layer and not why and scheme.is_for_weights:
            why = _why_not_packed(layer, plan.target)
        elif not why and decision.shifts:
            why = "it is rescaled"
        if layer and layer.activation not in varying:
            why = why or "what it reads depends on no input's values, so an engine may work its result out in advance"
        if why := why or (layer and _why_no_kernel(layer, scheme)):
            reasons[name_of(node)] = why
        elif layer:
            layers.append(layer)
    return layers, reasons


def widths_of(layer: Layer, scheme: Scheme) -> list[Scheme]:
    """Returns the schemes that its weights may be packed in, the fewest bits first. A table is read by whole rows."""
    has_blocks = scheme.block_for(layer.inputs) and not layer.is_table
    return [each for each in scheme.widths if has_blocks or each.granularity is not Granularity.BLOCK]


def _why_not_packed(layer: Layer, target: Target) -> str | None:
    if op_of(layer.node) == "Conv":
        return "a convolution's weights would be unpacked whole on every run, which is slower than FP16"
    if layer.outputs % 2 and not layer.has_tokens:
        return "it has an odd number of outputs, and scales its bias"
    copies = reach(layer.source[0].consumers(), lambda node: node.successors() if op_of(node) in COPYING_OPS else ())
    lookups = [node for node in copies if op_of(node) == "Gather"]
    if lookups and target is not Target.TENSORRT:
        return "its weights are also a table, which ONNX Runtime would unpack whole on every run"
    if any(node.graph is not graph_of(layer.source[0]) for node in lookups):
        return "its weights are a table that a branch reads, which TensorRT would unpack whole on every run"
    return None


def _varying(flow: Dataflow) -> set[ir.Value]:
    """Returns the values that depend on more than the constants and the shapes of the inputs."""
    found = {value for graph in all_graphs(flow.model.graph) for value in graph.inputs}
    for node in flow.nodes:
        op = flow.op[node]
        if op in RANDOM_OPS or (op not in SHAPE_OPS and not found.isdisjoint(values_read(node))):
            found.update(node.outputs)
    return found


def _why_no_kernel(layer: Layer, scheme: Scheme) -> str | None:
    """Returns why TensorRT would run the layer in 16 bits, which gives the error of 8 and none of their speed."""
    if layer.inputs < _FEWEST_CHANNELS:
        return f"with fewer than {_FEWEST_CHANNELS} input channels it is padded, and gains nothing"
    if layer.inputs % scheme.alignment or layer.outputs % scheme.alignment:
        return f"TensorRT's kernels need channel counts that are multiples of {scheme.alignment}"
    if layer.taps > scheme.most_taps:
        return f"TensorRT has no kernel for a window of more than {scheme.most_taps} elements"
    return None


def _is_plain_fp16(decision: Decision) -> bool:
    return decision.precision is Precision.FP16 and not decision.shifts


def with_eight_bits(plan: Plan, flow: Dataflow, layers: Mapping[str, Quantiser], kept: Collection[str]) -> Plan:
    """Returns the plan with all of `layers` quantised, except those that are `kept` in FP16."""
    nodes = dict(plan.nodes)
    for name, (quantisation, equalising) in layers.items():
        if name in kept:
            nodes[name] = replace(nodes[name], rule=Rule.SEARCH, reason="the budget is missed with it in 8 bits")
        else:
            nodes[name] = replace(nodes[name], quantisation=quantisation, equalising=equalising, fp32_accumulator=False)
    for add in flow.of_type(["Add"]):
        if _is_plain_fp16(decision := nodes[name_of(add)]) and (skip := _residual_input(flow, add, nodes)):
            reason = "with its residual input in 8 bits, it fuses into the convolution before it"
            nodes[name_of(add)] = replace(decision, reason=reason, quantisation=skip)
    return plan.with_decisions(nodes)


def _residual_input(flow: Dataflow, add: ir.Node, nodes: Mapping[str, Decision]) -> Quantisation | None:
    """Returns how conv(x) + skip reads the skip, if that is quantised anyway for a layer, and so is the result."""

    def as_read(value: ir.Value) -> Quantisation | None:
        layers = [reader for reader in flow.readers[value] if flow.op[reader] == "Conv" and reader.graph is add.graph]
        # A layer that is equalised by a Mul rounds another tensor.
        plain = (layer for layer in layers if not nodes[name_of(layer)].equalising or region_of(layer))
        return next(filter(None, (nodes[name_of(layer)].quantisation for layer in plain)), None)

    results = reach([add], flow.consumers, lambda node: flow.op[node] == "Relu")
    if len(operands := flow.variables(add)) != 2 or not any(as_read(node.outputs[0]) for node in results):
        return None
    for index, (skip, other) in enumerate((operands, operands[::-1])):
        layer = other.producer()
        if layer and flow.op[layer] == "Conv" and nodes[name_of(layer)].quantisation and (read := as_read(skip)):
            return Quantisation(read.activation, scale=read.scale, operand=index)
    return None


def neighbours(flow: Dataflow, layers: Collection[Layer]) -> Iterator[tuple[str, str]]:
    """Yields the pairs of layers that need a kernel to change a tensor's type, unless both have 8 bits or neither has.

    They read one tensor, or one writes what the other reads, through operators that fuse into it.
    """
    nodes, activations = {layer.node for layer in layers}, dict.fromkeys(layer.activation for layer in layers)

    def before(node: ir.Node) -> list[ir.Node]:
        operands = flow.inputs[node] if flow.op[node] in _FUSED_INTO_A_LAYER else []
        return flow.producers_of([value for value in operands if value not in activations])

    for activation in activations:
        readers = [name_of(node) for node in flow.readers[activation] if node in nodes]
        writers = [name_of(node) for node in reach(flow.producers_of([activation]), before) if node in nodes]
        yield from pairwise(readers)
        yield from ((writer, readers[0]) for writer in writers)


def fault_in(node: ir.Node, decision: Decision, plan: Plan) -> str | None:
    """Returns why the quantisation of an entry that was edited by hand cannot be applied."""
    if (quantisation := decision.quantisation) is None:
        return None
    layer, activation = layer_of(node), quantisation.activation
    if plan.scheme and plan.scheme.is_for_weights:
        return _fault_in_packing(layer_or_table_of(node), decision, plan.scheme, plan.target)
    if not plan.scheme or not _is_plain_fp16(decision) or decision.fp32_accumulator:
        return "only a plain FP16 node can be quantised, in a plan that names its scheme"
    if {each.name for each in (activation, quantisation.weights) if each} != {plan.scheme.name}:
        return f"its activation, its weights or both must have the plan's scheme, {plan.scheme.name}"
    if why := _fault_in_activation(quantisation, decision, layer):
        return why
    if layer is None:
        is_add = decision.op == "Add" and quantisation.operand in (0, 1)
        is_plain = not (quantisation.weights or decision.equalising)
        return None if is_add and is_plain else "only a layer with weights, or an Add, can be quantised"
    if quantisation.weights is None or quantisation.weights.granularity in (Granularity.BLOCK, Granularity.TOKEN):
        return "a layer's weights need a scheme, with one scale or one for each channel"
    shifts, offsets = decision.equalising, quantisation.offsets
    if quantisation.operand or (shifts and (len(shifts) != layer.inputs or max(map(abs, shifts)) > _LARGEST_SHIFT)):
        return "its operand or its equalising does not fit the layer"
    if offsets and not (layer.bias and len(offsets) == layer.outputs and all(map(math.isfinite, offsets))):
        return "its offsets do not fit the layer's bias"
    return None


def _fault_in_packing(layer: Layer | None, decision: Decision, scheme: Scheme, target: Target) -> str | None:
    if layer is None or decision.precision is not Precision.FP16:
        return "only an FP16 layer with weights can be quantised"
    widths = widths_of(layer, scheme)
    if decision.equalising or decision.quantisation not in [Quantisation(weights=each) for each in widths]:
        return f"it can have only weights, in {' or '.join(map(repr, map(str, widths)))}"
    return _why_not_packed(layer, target)


def _fault_in_activation(quantisation: Quantisation, decision: Decision, layer: Layer | None) -> str | None:
    scheme, scale = quantisation.activation, quantisation.scale
    if scheme is None:
        needs_one = scale is not None or decision.equalising
        return "a scale or an equalising needs a scheme for its activation" if needs_one else None
    if scheme.is_for_weights:
        return "its activation can have one scale, or one for each token"
    if scheme.granularity is Granularity.TOKEN:
        fits = layer and layer.has_tokens and scale is None
        return None if fits else "only a MatMul or a Gemm has a scale for each token, and then it states no scale"
    return None if 2.0**-24 <= (scale or 0) <= Precision.FP16.largest else "its scale must be a positive FP16 number"
