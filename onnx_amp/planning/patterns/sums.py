"""Long sums of activation times activation, as in linear attention or a Gram matrix."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, nearby, reach
from onnx_amp.analysis.sizes import Size, product
from onnx_amp.graph.ops import CAST_OPS, MAC_OPS, MATRIX_OPS, MOVEMENT_OPS
from onnx_amp.graph.products import Product
from onnx_amp.planning.lists import NORMS

_LONG = 1024  # terms
_LONGEST_WAY = 6
_KEEPS_A_SOFTMAX = MOVEMENT_OPS | CAST_OPS | {"Mul"}


def long_sums(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """sum(k * v) / n, from the sum to its division. Its terms do not cancel, so it grows with their number.

    No power of two suits it both when they are few and faint, and when they are many and large.
    """

    def ends(node: ir.Node) -> bool:
        return flow.op[node] in NORMS | {"Div", "Reciprocal"} or any(value.is_graph_output() for value in node.outputs)

    def onwards(node: ir.Node) -> list[ir.Node]:
        readers = [] if ends(node) else flow.consumers(node)
        return [each for each in readers if flow.op[each] not in MAC_OPS or _has_no_weights(flow, each)]

    def leads_to_its_end(start: ir.Node) -> list[ir.Node]:
        way = nearby([start], onwards, _LONGEST_WAY)
        scaled = [node for node in way if flow.op[node] == "Mul" and len(flow.variables(node)) == 1]
        return reach([*filter(ends, way), *scaled], flow.producers, set(way).__contains__)

    products = [node for node in flow.of_type(MATRIX_OPS) if _is_long(flow, node)]
    for start in products:
        yield from ((node, "it is in a long sum of products, before its division") for node in leads_to_its_end(start))
    for total in flow.of_type(["ReduceSum"]) if products else ():
        way = leads_to_its_end(total)
        if any(flow.op[node] in MATRIX_OPS for node in way):  # q @ sum(k), the divisor in linear attention
            yield from ((node, "it is in a long sum of products, before its division") for node in way)


def terms_summed(flow: Dataflow, node: ir.Node) -> int | None:
    """Returns the number of terms in each sum of a product, or None if that is dynamic or not known."""
    first, second = (flow.shapes.of(value) or () for value in node.inputs[:2])
    choices: list[list[Size]] = [list(second[1:] if flow.op[node] == "Conv" else second[:1])]
    if flow.op[node] in MATRIX_OPS:
        choices = [Product(node).summed_sizes(0, first), Product(node).summed_sizes(1, second)]
    return next((count for sizes in choices if sizes and isinstance(count := product(sizes), int)), None)


def _has_no_weights(flow: Dataflow, node: ir.Node) -> bool:
    return flow.op[node] in MATRIX_OPS and not any(value in flow.constants for value in flow.inputs[node][:2])


def _is_long(flow: Dataflow, node: ir.Node) -> bool:
    """Returns whether the node is a long sum.

    A raw input times an activation is none, since such an input is an adjacency or an alignment, and mostly zeros.
    """
    operands = flow.inputs[node][:2]
    if len(operands) < 2 or not _has_no_weights(flow, node) or len({each in flow.learned for each in operands}) > 1:
        return False
    if not all(map(flow.shapes.of, operands)) or (terms_summed(flow, node) or _LONG) < _LONG:
        return False
    return not _is_in_attention(flow, node)


def _is_in_attention(flow: Dataflow, product: ir.Node) -> bool:
    """Returns whether its result goes to a Softmax, or an operand is a set of weights that add up to 1."""

    def backwards(node: ir.Node) -> list[ir.Node]:
        return flow.producers(node) if node is product or flow.op[node] in _KEEPS_A_SOFTMAX else []

    def normalises(node: ir.Node) -> bool:
        return flow.op[node] == "Div" and any(flow.op[each] == "Exp" for each in flow.producers(node))

    around = [
        *nearby([product], backwards, _LONGEST_WAY),
        *nearby([product], flow.consumers_except(MAC_OPS), _LONGEST_WAY),
    ]
    return any(flow.op[node] == "Softmax" or normalises(node) for node in around)
