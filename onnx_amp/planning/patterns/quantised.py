"""Layers between Quantize and Dequantize nodes."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.graph.ops import MAC_OPS, RESHAPE_OPS, ops
from onnx_amp.planning.dataflow import Dataflow, reach

_DEQUANTIZERS = ops("DequantizeLinear com.microsoft.DequantizeLinear")
_QUANTIZERS = ops("QuantizeLinear com.microsoft.QuantizeLinear")


def quantised_layers(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """op(DQ(a), DQ(b)), up to the next Q: runtimes fuse this into an integer kernel, unless a Cast is in the way."""
    dequantised = set(reach(flow.of_type(_DEQUANTIZERS), flow.consumers, lambda node: flow.op[node] in RESHAPE_OPS))
    if not dequantised:
        return
    layers = [
        node
        for node in flow.of_type(MAC_OPS)
        if all(value.producer() in dequantised for value in flow.inputs[node][:2])
    ]
    before = reach(layers, flow.producers, dequantised.__contains__)

    def is_between(node: ir.Node) -> bool:
        return flow.op[node] not in MAC_OPS

    fed = set(reach([*layers, *dequantised], flow.consumers, is_between))
    after = reach(flow.of_type(_QUANTIZERS), flow.producers, lambda node: node in fed and is_between(node))
    for node in *before, *after:
        yield node, "it is quantised, and a Cast would stop it from running in integers"
