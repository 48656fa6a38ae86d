"""Finds where a graph picks or decides: the places at which a little rounding changes an output by a lot."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_amp.analysis.dataflow import reach
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.ops import MAC_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import all_nodes, name_of, nodes_inside, present_inputs, subgraphs, values_read

PICKING_OPS = ops("Compress NonMaxSuppression NonZero TopK")
"""They give some of their input's entries, in an order and a number that depend on its values."""
_CHOOSING_OPS = ops("ArgMax ArgMin Hardmax")
_THRESHOLD_OPS = ops("Greater GreaterOrEqual Less LessOrEqual Shrink Sign ThresholdedRelu")
_ROUNDING_OPS = ops("Cast Ceil Floor QuantizeLinear Round")
# They make exact ties and zeros, so a selector that reads one really decides on what came before.
_TYING_OPS = ops("MaxPool ReduceMax ReduceMin Relu")


@dataclass(frozen=True)
class Selected:
    """An output that lies behind a selector."""

    pickers: frozenset[str]
    """The nodes that may change its rows' order and number. With none, each element is decided in its place."""
    is_rounded: bool
    """The output's whole numbers may be measurements, which can be one off."""
    lists_coordinates: bool
    """Only NonZero picks the output, so its rows run along the last axis."""
    is_ranked: bool
    """Only TopK picks the output, and sorts it."""
    has_columns: bool
    """This is False for TopK's own outputs, where each index on every other axis has a list of its own."""


@dataclass(frozen=True)
class Selection:
    """The tail of a graph, from its selectors on."""

    outputs: dict[str, Selected]
    inputs: list[str]
    """These are the tensors that the tail reads from the rest of the graph."""
    scores: dict[str, int | None]
    """The inputs that selectors decide on, each with the axis that it is ranked along, if any."""
    places: frozenset[str]
    """The other inputs that rounding moves, such as the boxes."""
    has_layers: bool


def find_selection(model: ir.Model) -> Selection | None:
    """Returns None if no output of the prepared model depends on a selector, as for most models."""
    graph = model.graph
    nodes = all_nodes(graph)
    if not any(_may_select(node) for node in nodes):
        return None
    flow = _Flow(graph, nodes)
    before_layers = set(reach([flow.outer[node] for node in nodes if op_of(node) in MAC_OPS], flow.producers))
    # A threshold in front of a layer is an activation function, and no decision.
    deciding = [
        (node, value)
        for node in nodes
        for value in flow.decided_on(node)
        if op_of(node) in PICKING_OPS or before_layers.isdisjoint(flow.readers(flow.outer[node]))
    ]
    starts = reach([flow.outer[node] for node, _ in deciding], lambda node: _tying(node, flow))
    tail = set(reach(starts, flow.readers))
    outputs = {
        name_of(value): selected
        for value in graph.outputs
        if value.producer() in tail and (selected := _selected(value, flow, tail, {node for node, _ in deciding}))
    }
    ends = [node for value in graph.outputs if value.name in outputs and (node := value.producer())]
    needed = reach(ends, flow.producers, tail.__contains__)
    inputs = list(dict.fromkeys(_entering(needed, flow, tail)))
    if not outputs or any(tensor_dtype(value) is None for value in inputs):
        return None

    axes = {value: _ranked_axis(node) for node, value in deciding}
    inner = [producer for value in axes if (producer := value.producer()) and flow.outer[producer] in tail]
    feeding = reach([flow.outer[node] for node in inner], flow.producers, tail.__contains__)
    scores = {*axes, *_entering(feeding, flow, tail)}
    moved = [value for value in inputs if value in flow.rounded]
    return Selection(
        outputs,
        list(map(name_of, inputs)),
        {name_of(value): axes.get(value) for value in moved if value in scores},
        frozenset(name_of(value) for value in moved if value not in scores),
        any(op_of(node) in MAC_OPS and flow.outer[node] in needed for node in nodes),
    )


class _Flow:
    """The main graph's dataflow, in which a control-flow node stands for all that is inside it."""

    def __init__(self, graph: ir.Graph, nodes: list[ir.Node]) -> None:
        self.inside = {node: [*nodes_inside(node), node] for node in graph}
        self.outer = {each: node for node, inside in self.inside.items() for each in inside}
        self.reads = {
            node: [value for each in inside for value in values_read(each) if value.graph is graph]
            for node, inside in self.inside.items()
        }
        self._readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in graph}
        self.varying = {value for value in graph.inputs if not value.is_initializer()}
        for node in graph:
            for producer in self.producers(node):
                self._readers[producer].append(node)
            if not self.varying.isdisjoint(self.reads[node]):
                self.varying.update(node.outputs)
        self.rounded = {value for value in graph.inputs if is_float(value) and value in self.varying}
        """These are the floats that 16 bits would round, unlike those made of sizes, counts and masks."""
        self.learned: set[ir.Value] = set()
        passes = 2 if len(nodes) > len(graph) else 1  # A loop comes after its body, whose inputs it marks.
        for node in nodes * passes:
            self._follow(node)

    def _follow(self, node: ir.Node) -> None:
        op, sources = op_of(node), values_read(node)
        is_layer = op in MAC_OPS or (op == "Gather" and sources[0].is_initializer())
        for found in self.rounded, self.learned:
            if is_layer or (op not in SHAPE_OPS and not found.isdisjoint(sources)):
                found.update(filter(is_float, node.outputs))
            for body in subgraphs(node) if not found.isdisjoint(node.inputs) else ():
                found.update(filter(is_float, body.inputs))

    def producers(self, node: ir.Node) -> list[ir.Node]:
        return [producer for value in self.reads[node] if (producer := value.producer())]

    def readers(self, node: ir.Node) -> list[ir.Node]:
        return self._readers[node]

    def decided_on(self, node: ir.Node) -> list[ir.Value]:
        """Returns the floats whose rounding can change the node's result by a lot."""
        if not _may_select(node):
            return []
        op, operands = op_of(node), present_inputs(node)
        if op == "Equal":  # only as in x == MaxPool(x), which finds peaks
            operands = operands if any(_is_tying(value) for value in operands) else []
        elif op not in _THRESHOLD_OPS:
            operands = operands[1:2] if op in ("Compress", "NonMaxSuppression") else operands[:1]
        # A whole number that is made of a raw input is an index, and must be exact.
        moved = self.learned if op in _ROUNDING_OPS else self.rounded
        return [value for value in operands if value in moved]


def _may_select(node: ir.Node) -> bool:
    op = op_of(node)
    if op == "Cast":
        return is_float(node.inputs[0]) and not ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
    return op in PICKING_OPS or op in _CHOOSING_OPS or op in _THRESHOLD_OPS or op in _ROUNDING_OPS or op == "Equal"


def _is_tying(value: ir.Value) -> bool:
    return (producer := value.producer()) is not None and op_of(producer) in _TYING_OPS


def _tying(node: ir.Node, flow: _Flow) -> list[ir.Node]:
    return [producer for producer in flow.producers(node) if op_of(producer) in _TYING_OPS]


def _entering(nodes: list[ir.Node], flow: _Flow, tail: set[ir.Node]) -> Iterator[ir.Value]:
    for node in nodes:
        yield from (value for value in flow.reads[node] if value in flow.varying and value.producer() not in tail)


def _selected(output: ir.Value, flow: _Flow, tail: set[ir.Node], selectors: set[ir.Node]) -> Selected | None:
    upstream = reach(filter(None, [output.producer()]), flow.producers, tail.__contains__)
    nodes = [node for outer in upstream for node in flow.inside[outer]]
    pickers = [node for node in nodes if op_of(node) in PICKING_OPS]
    if selectors.isdisjoint(nodes) or tensor_dtype(output) is None:
        return None
    return Selected(
        frozenset(map(name_of, pickers)),
        any(op_of(node) in _ROUNDING_OPS for node in nodes if node in selectors),
        {op_of(node) for node in pickers} == {"NonZero"},
        bool(pickers) and all(op_of(node) == "TopK" and node.attributes.get_int("sorted", 1) for node in pickers),
        not any(op_of(node) == "TopK" and output in node.outputs for node in pickers),
    )


def _ranked_axis(node: ir.Node) -> int | None:
    op = op_of(node)
    if op == "TopK" or op in _CHOOSING_OPS:
        return node.attributes.get_int("axis", 0 if op.startswith("Arg") else -1)
    return None
