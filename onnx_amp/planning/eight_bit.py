"""Where an FP16 plan can step down to 8 bits, by TensorRT's rules for explicit quantisation."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.formats.plan import Decision, Plan, Quantisation, Rule
from onnx_amp.graph.eight_bit import Layer, layer_of
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import EightBit, Precision

_ALIGNMENT = 16  # channels


def quantisable(flow: Dataflow, plan: Plan, kind: EightBit) -> list[Layer]:
    """A product of two activations is left out, since attention fuses in FP16."""
    layers = (layer_of(node) for node in flow.model.graph if _is_plain_fp16(plan.nodes[name_of(node)]))
    return [layer for layer in layers if layer and _has_a_kernel(layer, kind)]


def _is_plain_fp16(decision: Decision) -> bool:
    return decision.precision is Precision.FP16 and not decision.shifts


def _has_a_kernel(layer: Layer, kind: EightBit) -> bool:
    """FP8 has none for other sizes. A thinner INT8 layer, such as the first of a CNN, is padded and gains nothing."""
    if kind is EightBit.FP8:
        return not (layer.inputs % _ALIGNMENT or layer.outputs % _ALIGNMENT)
    return layer.inputs >= _ALIGNMENT


def with_eight_bits(plan: Plan, flow: Dataflow, layers: Mapping[str, Quantisation], kept: Collection[str]) -> Plan:
    """All of `layers` but those that are `kept` in FP16."""
    nodes = dict(plan.nodes)
    for name, quantisation in layers.items():
        if name in kept:
            nodes[name] = replace(nodes[name], rule=Rule.SEARCH, reason="the budget is missed with it in 8 bits")
        else:
            nodes[name] = replace(nodes[name], quantisation=quantisation, fp32_accumulator=False)
    for add in flow.of_type(["Add"]):
        if _is_plain_fp16(decision := nodes[name_of(add)]) and (skip := _residual_input(flow, add, nodes)):
            reason = "with its residual input in 8 bits, it fuses into the convolution before it"
            nodes[name_of(add)] = replace(decision, reason=reason, quantisation=skip)
    return plan.model_copy(update={"nodes": nodes})


def _residual_input(flow: Dataflow, add: ir.Node, nodes: Mapping[str, Decision]) -> Quantisation | None:
    """In conv(x) + skip, where the skip is quantised anyway for a layer, and so is the result."""

    def as_read(value: ir.Value) -> Quantisation | None:
        layers = (nodes[name_of(reader)].quantisation for reader in flow.readers[value] if flow.op[reader] == "Conv")
        return next(filter(None, layers), None)

    results = reach([add], flow.consumers, lambda node: flow.op[node] == "Relu")
    if len(operands := flow.variables(add)) != 2 or not any(as_read(node.outputs[0]) for node in results):
        return None
    for index, (skip, other) in enumerate((operands, operands[::-1])):
        layer = other.producer()
        if layer and flow.op[layer] == "Conv" and nodes[name_of(layer)].quantisation and (read := as_read(skip)):
            return Quantisation(read.scale, index)
    return None


def fault_in(quantisation: Quantisation, node: ir.Node, decision: Decision, plan: Plan) -> str | None:
    """Why an entry that was edited by hand cannot be applied."""
    layer = layer_of(node)
    if not plan.eight_bit or not _is_plain_fp16(decision) or decision.fp32_accumulator:
        return "only a plain FP16 node can be quantised, in a plan that names its eight_bit type"
    if not 2.0**-24 <= quantisation.scale <= Precision.FP16.largest:
        return "its scale must be a positive FP16 number"
    if layer is None:
        is_add = decision.op == "Add" and quantisation.operand in (0, 1)
        return (
            None if is_add and not quantisation.smoothing else "only a layer with weights, or an Add, can be quantised"
        )
    smoothing, offsets = quantisation.smoothing, quantisation.offsets
    if quantisation.operand or (smoothing and (len(smoothing) != layer.inputs or layer.channel_axis != -1)):
        return "its operand or its smoothing does not fit the layer"
    if offsets and not (layer.bias and len(offsets) == layer.outputs and all(map(math.isfinite, offsets))):
        return "its offsets do not fit the layer's bias"
    return None
