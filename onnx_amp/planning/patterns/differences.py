"""Subtractions that cancel. The difference of two large numbers has their absolute error, and is small itself."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, nearby, reach
from onnx_amp.graph.ops import CAST_OPS, MATRIX_OPS, MOVEMENT_OPS, ops
from onnx_amp.planning.patterns.norms import is_square

_KEEPS_A_LEVEL = MOVEMENT_OPS | CAST_OPS | ops("Add Neg Sub")
_LONGEST_WAY = 4


def differences(flow: Dataflow, exact: set[ir.Node]) -> Iterator[tuple[ir.Node, str]]:
    """a - b, where a or b has all its digits still: it comes from a raw input, a table, or one of the `exact` nodes.

    The way from there is kept. That adds no cast, since one is needed either before it or after it.
    """

    def is_on_the_way(node: ir.Node) -> bool:
        return node not in exact and _keeps_a_level(flow, node) and not _reads_rows(flow, node)

    def has_digits(value: ir.Value) -> bool:
        return value.producer() in exact or value not in flow.learned

    def is_source(node: ir.Node) -> bool:
        return flow.is_embedding(node) or any(map(has_digits, flow.variables(node)))

    subtractions = [node for node in flow.of_type(["Sub"]) if node not in exact]
    way = reach(subtractions, flow.producers, is_on_the_way)
    for node in reach(filter(is_source, way), flow.consumers, set(way).__contains__):
        yield node, "it leads to a subtraction that may cancel"


def _reads_rows(flow: Dataflow, node: ir.Node) -> bool:
    """Returns whether the node looks up embeddings. A table with one number an entry is a schedule, as in diffusion."""
    shape = flow.shapes.of(node.inputs[0]) if flow.is_embedding(node) else None
    return shape is not None and any(size != 1 for size in shape[1:])


def expanded_distances(flow: Dataflow) -> Iterator[tuple[ir.Node, list[ir.Node]]]:
    """|a|**2 - 2 a @ b + |b|**2, which is near zero for the nearest b. Gives the product, and the way to the sum."""

    def backwards(node: ir.Node) -> list[ir.Node]:
        return flow.producers(node) if _keeps_a_level(flow, node) else []

    def onwards(node: ir.Node) -> list[ir.Node]:
        return [each for each in flow.consumers(node) if _keeps_a_level(flow, each)]

    def origins(values: list[ir.Value]) -> set[ir.Value]:
        copies = [node for node in _near(flow.producers_of(values), backwards) if _keeps_a_level(flow, node)]
        return {*values, *(value for node in copies for value in flow.variables(node))}

    for total, squared in _squared_lengths(flow):
        a = origins(squared)
        after = _near([total], onwards)
        for product in dict.fromkeys([*_near(after, backwards), *(each for n in after for each in flow.consumers(n))]):
            if (
                flow.op[product] in MATRIX_OPS
                and product is not total
                and not a.isdisjoint(origins(flow.variables(product)[:2]))
            ):
                yield product, [*after, *_near([product], onwards)]


def _squared_lengths(flow: Dataflow) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """Yields each node that gives |a|**2, with its a."""
    yield from ((node, flow.variables(node)) for node in flow.of_type(["ReduceSumSquare"]))
    for square in (node for node in flow.of_type(["Einsum", "Mul", "Pow"]) if is_square(flow, node)):
        lengths = [node for node in flow.producers(square) if flow.op[node] == "ReduceL2"]
        if lengths or flow.op[square] == "Einsum":
            yield square, flow.variables(lengths[0] if lengths else square)
        yield from ((node, flow.variables(square)) for node in flow.consumers(square) if flow.op[node] == "ReduceSum")


def _keeps_a_level(flow: Dataflow, node: ir.Node) -> bool:
    return flow.is_scaling(node) or flow.op[node] in _KEEPS_A_LEVEL


def _near(starts: list[ir.Node], neighbours: Callable[[ir.Node], list[ir.Node]]) -> list[ir.Node]:
    return nearby(starts, neighbours, _LONGEST_WAY)
