"""A runtime unpacks weights inside their product's kernel only if no Cast lies between the two.

So a product and the DequantizeLinear of its weights have one precision.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.formats.plan import Decision, Rule
from onnx_amp.graph.packed import READERS_OF_PACKED, unpacking_for
from onnx_amp.options.choices import Precision


def for_unpacking(flow: Dataflow, decisions: Mapping[ir.Node, Decision]) -> Iterator[tuple[ir.Node, Decision]]:
    """Yields the decisions to change. Where an FP32 product shares the weights, a later one sets them back."""
    products = flow.of_type(READERS_OF_PACKED) if flow.of_type(["DequantizeLinear"]) else []
    for product in sorted(products, key=lambda node: not decisions[node].is_low):
        own, nodes = decisions[product], unpacking_for(product)
        firm = [node for node in nodes if decisions[node].rule not in (Rule.LIST, Rule.PROPAGATION)]
        kept = next((decisions[node] for node in firm if decisions[node].precision is Precision.FP32), None)
        if kept and own.is_low and own.rule is not Rule.OVERRIDE:
            reason = f"it unpacks its weights inside its kernel, and that is FP32: {kept.reason}"
            yield product, (own := Decision(own.op, Precision.FP32, kept.rule, reason))
        for node in (node for node in nodes if node not in firm and own.precision):
            yield node, Decision(flow.op[node], own.precision, Rule.PROPAGATION, "it unpacks a product's weights")
