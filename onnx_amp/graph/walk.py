"""Visits a model's graphs, nodes and values, subgraphs included."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx
import onnx_ir as ir

from onnx_amp.graph.ops import COPYING_OPS, op_of

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is _GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type is _GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Returns producers before consumers. A node comes after the nodes of its subgraphs."""
    nodes: list[ir.Node] = []
    for node in graph:
        if node.attributes:
            for subgraph in subgraphs(node):
                nodes += all_nodes(subgraph)
        nodes.append(node)
    return nodes


def nodes_inside(node: ir.Node) -> list[ir.Node]:
    """Returns the nodes of its subgraphs, at any depth."""
    return [inner for subgraph in subgraphs(node) for inner in all_nodes(subgraph)]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Returns outer graphs before inner ones."""
    graphs = [graph]
    for outer in graphs:
        graphs += [inner for node in outer if node.attributes for inner in subgraphs(node)]
    return graphs


def all_values(graph: ir.Graph, nodes: Iterable[ir.Node] | None = None) -> list[ir.Value]:
    """Returns each value once, the graph's own before its subgraphs'. Omitted optional outputs are left out.

    Walking a graph is slow, so a caller that has `all_nodes(graph)` passes it.
    """
    values: dict[object, list[ir.Value]] = {graph: []}
    for node in all_nodes(graph) if nodes is None else nodes:
        values.setdefault(node.graph, []).extend(node.outputs)
        if node.attributes:
            values.update((inner, []) for inner in subgraphs(node) if inner not in values)
    return [
        value
        for each, results in values.items()
        if isinstance(each, ir.Graph)
        for value in (
            *each.inputs,
            *(v for v in each.initializers.values() if not v.is_graph_input()),
            *(v for v in results if v.name),
        )
    ]


def present_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def sources_of(node: ir.Node) -> list[ir.Node]:
    """Returns the nodes that make its inputs, of any type."""
    return [producer for value in present_inputs(node) if (producer := value.producer())]


def values_read(node: ir.Node) -> list[ir.Value]:
    """Returns its inputs, and what its subgraphs return."""
    return [*present_inputs(node), *(value for body in subgraphs(node) for value in body.outputs)]


def captured_by(node: ir.Node) -> list[ir.Value]:
    """Returns the outer values that its subgraphs read."""
    if not (inner := {graph for body in subgraphs(node) for graph in all_graphs(body)}):
        return []
    read = (value for each in nodes_inside(node) for value in values_read(each))
    returned = (value for body in subgraphs(node) for value in body.outputs)
    return [value for value in dict.fromkeys([*read, *returned]) if value.graph not in inner]


def copied_from(
    value: ir.Value, copying: Collection[str], admit: Callable[[ir.Node], bool] = lambda node: True
) -> list[ir.Value]:
    """Returns the value, then the first input of its producer, and so on while those are admitted `copying` ops."""
    chain = [value]
    while (node := chain[-1].producer()) and op_of(node) in copying:
        if not node.inputs or node.inputs[0] is None or not admit(node):
            break
        chain.append(node.inputs[0])
    return chain


def origin_of(value: ir.Value | None, copying: Collection[str]) -> ir.Value | None:
    """Returns the value that this one is a copy of, behind any number of `copying` ops."""
    return None if value is None else copied_from(value, copying)[-1]


def through_branches(value: ir.Value) -> list[ir.Value]:
    """Returns the value, and what it is a copy of: through Identity, and in each branch of an If that returns it."""
    node = value.producer()
    if node is None or node.domain or node.op_type not in ("Identity", "If"):
        return [value]
    sources = [branch.outputs[node.outputs.index(value)] for branch in subgraphs(node)] or present_inputs(node)
    return [value, *(each for source in sources for each in through_branches(source))]


def graph_of(value: ir.Value) -> ir.Graph:
    graph = value.graph
    assert isinstance(graph, ir.Graph)
    return graph


def remove_if_unused(value: ir.Value) -> None:
    if value.uses() or value.is_graph_output():
        return
    if producer := value.producer():
        graph_of(value).remove(producer, safe=True)
    else:
        del graph_of(value).initializers[name_of(value)]


def remove_unused_copies(value: ir.Value) -> None:
    """Removes a constant that nothing reads any more, with each Identity and Transpose that led from it to `value`."""
    for each in copied_from(value, COPYING_OPS):
        remove_if_unused(each)


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def proto_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def proto_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    graphs = [model.graph]
    graphs += [inner for body in model.functions for node in body.node for inner in proto_subgraphs(node)]
    for outer in graphs:
        graphs += [inner for node in outer.node if node.attribute for inner in proto_subgraphs(node)]
    return graphs


def proto_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in proto_graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node
