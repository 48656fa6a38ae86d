"""Finds where an FP16 plan can step down to a scheme, by TensorRT's rules for explicit quantisation."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.formats.plan import Decision, Plan, Quantisation, Rule
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.eight_bit import Layer, layer_of
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision

_FEWEST_CHANNELS = 16


def quantisable(flow: Dataflow, plan: Plan, scheme: Scheme) -> list[Layer]:
    """A product of two activations is left out, since attention fuses in FP16."""
    layers = (layer_of(node) for node in flow.model.graph if _is_plain_fp16(plan.nodes[name_of(node)]))
    return [layer for layer in layers if layer and _has_a_kernel(layer, scheme)]


def _is_plain_fp16(decision: Decision) -> bool:
    return decision.precision is Precision.FP16 and not decision.shifts


def _has_a_kernel(layer: Layer, scheme: Scheme) -> bool:
    """A thinner layer, such as the first of a CNN, is padded and gains nothing."""
    return layer.inputs >= _FEWEST_CHANNELS and not (
        layer.inputs % scheme.alignment or layer.outputs % scheme.alignment
    )


def with_eight_bits(plan: Plan, flow: Dataflow, layers: Mapping[str, Quantisation], kept: Collection[str]) -> Plan:
    """Returns the plan with all of `layers` quantised, except those that are `kept` in FP16."""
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
    """Returns how conv(x) + skip reads the skip, if that is quantised anyway for a layer, and so is the result."""

    def as_read(value: ir.Value) -> Quantisation | None:
        layers = (nodes[name_of(reader)].quantisation for reader in flow.readers[value] if flow.op[reader] == "Conv")
        return next(filter(None, layers), None)

    results = reach([add], flow.consumers, lambda node: flow.op[node] == "Relu")
    if len(operands := flow.variables(add)) != 2 or not any(as_read(node.outputs[0]) for node in results):
        return None
    for index, (skip, other) in enumerate((operands, operands[::-1])):
        layer = other.producer()
        if layer and flow.op[layer] == "Conv" and nodes[name_of(layer)].quantisation and (read := as_read(skip)):
            return Quantisation(read.activation, scale=read.scale, operand=index)
    return None


def fault_in(quantisation: Quantisation, node: ir.Node, decision: Decision, plan: Plan) -> str | None:
    """Returns why an entry that was edited by hand cannot be applied."""
    layer, activation = layer_of(node), quantisation.activation
    if not plan.scheme or not _is_plain_fp16(decision) or decision.fp32_accumulator:
        return "only a plain FP16 node can be quantised, in a plan that names its scheme"
    if {each.name for each in (activation, quantisation.weights) if each} != {plan.scheme.name}:
        return f"its activation, its weights or both must have the plan's scheme, {plan.scheme.name}"
    if activation is None:
        if quantisation.scale is not None or quantisation.smoothing:
            return "a scale or a smoothing needs a scheme for its activation"
    elif activation.granularity is not Granularity.TENSOR:
        return "its activation can have only one scale"
    elif not 2.0**-24 <= (quantisation.scale or 0) <= Precision.FP16.largest:
        return "its scale must be a positive FP16 number"
    if layer is None:
        is_add = decision.op == "Add" and quantisation.operand in (0, 1)
        is_plain = not (quantisation.weights or quantisation.smoothing)
        return None if is_add and is_plain else "only a layer with weights, or an Add, can be quantised"
    if quantisation.weights is None:
        return "a layer's weights need a scheme"
    smoothing, offsets = quantisation.smoothing, quantisation.offsets
    if quantisation.operand or (smoothing and (len(smoothing) != layer.inputs or layer.channel_axis != -1)):
        return "its operand or its smoothing does not fit the layer"
    if offsets and not (layer.bias and len(offsets) == layer.outputs and all(map(math.isfinite, offsets))):
        return "its offsets do not fit the layer's bias"
    return None
