"""Layers between Quantize and Dequantize nodes."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.eight_bit import DEQUANTIZERS, QUANTIZERS
from onnx_amp.graph.ops import CAST_OPS, MAC_OPS, RESHAPE_OPS


def integer_products(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """float(MatMulInteger(a, b) + bias) * (scale_a * scale_b): the sum is huge and the scale is tiny."""

    def readers(node: ir.Node) -> list[ir.Node]:
        return [] if flow.op[node] in CAST_OPS else list(node.outputs[0].consumers())

    scales = flow.is_one_of(RESHAPE_OPS | {"Div", "Mul"})
    sums = reach(
        flow.of_type(["ConvInteger", "MatMulInteger"]), readers, flow.is_one_of(RESHAPE_OPS | CAST_OPS | {"Add"})
    )
    casts = [node for node in sums if flow.op[node] in CAST_OPS]
    for node in reach(reach(casts, flow.consumers, scales), flow.producers, scales):
        yield node, "it scales an integer product, which does not fit 16 bits"


def quantised_layers(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """op(DQ(a), DQ(b)), up to the next Q: runtimes fuse this into an integer kernel, unless a Cast is in the way."""
    dequantised = set(reach(flow.of_type(DEQUANTIZERS), flow.consumers, flow.is_one_of(RESHAPE_OPS)))
    if not dequantised:
        return
    layers = [
        node
        for node in flow.of_type(MAC_OPS)
        if all(value.producer() in dequantised for value in flow.inputs[node][:2])
    ]
    before = reach(layers, flow.producers, dequantised.__contains__)
    fed = set(reach([*layers, *dequantised], flow.consumers_except(MAC_OPS)))
    after = reach(flow.of_type(QUANTIZERS), flow.producers, lambda node: node in fed and flow.op[node] not in MAC_OPS)
    for node in *before, *after:
        yield node, "it is quantised, and a Cast would stop it from running in integers"
