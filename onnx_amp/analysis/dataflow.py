"""The floating-point dataflow of a prepared model, with the facts about it that several rules share."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

import onnx_ir as ir

from onnx_amp.analysis.constants import known_extents
from onnx_amp.analysis.shapes import ShapeAnalysis
from onnx_amp.graph.constants import Extent
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.links import Links
from onnx_amp.graph.ops import CAST_OPS, FUSED_PRODUCTS, MAC_OPS, SHAPE_OPS, op_of
from onnx_amp.graph.walk import all_nodes, name_of, origin_of, subgraphs

_SMALLEST_TABLE = 1024  # elements


class Dataflow:
    def __init__(self, model: ir.Model, links: Links | None = None) -> None:
        self.model = model
        links = links or Links()
        inputs, outputs = (
            {name_of(value): value for value in ends} for ends in (model.graph.inputs, model.graph.outputs)
        )
        self.fed_back = {inputs[to]: outputs[name] for name, to in links.pairs if to in inputs and name in outputs}
        """This maps each input to the output that it takes in the next step."""
        self._passed_in = [inputs[to] for _, to in links.pairs if to in inputs and is_float(inputs[to])]
        self.nodes = all_nodes(model.graph)
        self.op = {node: op_of(node) for node in self.nodes}
        self.inputs = {node: self._float_inputs(node) for node in self.nodes}
        """These are the floats whose values a node reads. A control-flow node also reads what its subgraphs return."""
        self.outputs = {node: list(filter(is_float, node.outputs)) for node in self.nodes}
        self.readers: defaultdict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._by_op: defaultdict[str, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            self._by_op[self.op[node]].append(node)
            for value in dict.fromkeys(self.inputs[node]):
                self.readers[value].append(node)
        self.origins = dict(pair for loop in self.of_type(["Loop", "Scan"]) for pair in _body_inputs(loop))
        """This says where each input of a loop's body comes from."""
        for inner, origins in self.origins.items():
            for origin in origins:
                self.readers[origin] = list(dict.fromkeys(self.readers[origin] + self.readers[inner]))

    def _float_inputs(self, node: ir.Node) -> list[ir.Value]:
        op = self.op[node]
        if op in SHAPE_OPS:
            return []
        values = node.inputs[:1] if op == "CastLike" else node.inputs
        if node.attributes:
            values = (*values, *(value for body in subgraphs(node) for value in body.outputs))
        return [value for value in values if value is not None and is_float(value)]

    def of_type(self, types: Iterable[str]) -> list[ir.Node]:
        return [node for op in sorted(types) for node in self._by_op.get(op, ())]

    def producers(self, node: ir.Node) -> list[ir.Node]:
        return self.producers_of(self.inputs[node])

    def producers_of(self, values: list[ir.Value]) -> list[ir.Node]:
        """Returns the nodes that make the values.

        An input of a loop's body comes from outside the loop, and from the iteration before.
        """
        if self.origins:
            values = [origin for value in values for origin in self.origins.get(value, (value,))]
        return [producer for value in values if (producer := value.producer())]

    def consumers(self, node: ir.Node) -> list[ir.Node]:
        return [reader for value in self.outputs[node] for reader in self.readers[value]]

    def producers_until(self, ends: Collection[str]) -> Callable[[ir.Node], list[ir.Node]]:
        """Returns the step of a walk backwards that reaches the operators in `ends`, and goes no further."""
        return lambda node: [] if self.op[node] in ends else self.producers(node)

    def consumers_except(self, barred: Collection[str]) -> Callable[[ir.Node], list[ir.Node]]:
        """Returns the step of a walk forwards that stops before the operators in `barred`."""
        return lambda node: [reader for reader in self.consumers(node) if self.op[reader] not in barred]

    def is_one_of(self, types: Collection[str]) -> Callable[[ir.Node], bool]:
        return lambda node: self.op[node] in types

    def variables(self, node: ir.Node) -> list[ir.Value]:
        """Returns the float inputs that are not constants."""
        return [value for value in self.inputs[node] if value not in self.constants]

    def is_scaling(self, node: ir.Node) -> bool:
        """Returns whether the node is a Mul or a Div of one variable and a constant."""
        return self.op[node] in ("Div", "Mul") and len(self.variables(node)) == 1

    @cached_property
    def constants(self) -> dict[ir.Value, Extent]:
        """Returns every FP32 or double constant, also where it has been reshaped, cast or computed from numbers."""
        invariants = {
            inner: outer[0]
            for inner, outer in self.origins.items()
            if all(origin_of(again, ["Identity"]) is inner for again in outer[1:])
        }
        return known_extents(self.model.graph, self.op, invariants)

    @cached_property
    def shapes(self) -> ShapeAnalysis:
        return ShapeAnalysis(self.model.graph, self.op)

    @cached_property
    def from_integers(self) -> set[ir.Value]:
        """Returns the floats made of integers, booleans and constants alone: lengths, positions and masks."""
        casts = [node for node in self.of_type(CAST_OPS) if self.outputs[node] and not self.inputs[node]]
        casts = [node for node in casts if node.inputs[0] is not None and not _is_fractional(node.inputs[0])]
        found = {node.outputs[0] for node in casts}

        def joins(node: ir.Node) -> bool:
            pure = self.op[node] not in MAC_OPS and found.issuperset(self.variables(node))
            if pure:
                found.update(self.outputs[node])
            return pure

        reach(casts, self.consumers, joins)
        return found

    def is_embedding(self, node: ir.Node) -> bool:
        """Returns whether the node is a Gather of rows from a large constant table."""
        table = node.inputs[0] if self.op[node] == "Gather" else None
        return table is not None and table in self.constants and self.constants[table].size >= _SMALLEST_TABLE

    @cached_property
    def learned(self) -> set[ir.Value]:
        """Returns the activations, which lie downstream of a layer.

        They are of modest size, unlike raw inputs and counts.
        """
        layers = [*self.of_type(MAC_OPS | FUSED_PRODUCTS), *filter(self.is_embedding, self.of_type(["Gather"]))]
        layers += [reader for value in self._passed_in for reader in self.readers[value]]
        learned = {*self._passed_in, *(value for node in reach(layers, self.consumers) for value in self.outputs[node])}
        learned.update([inner for inner, origins in self.origins.items() if origins[0] in learned])
        return learned


def _body_inputs(loop: ir.Node) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Yields each float input of the body, with its outer value and, for a state, what the body returns for it."""
    for body in subgraphs(loop):
        scanned = loop.attributes.get_int("num_scan_inputs", 0)
        states, returned = len(body.inputs) - scanned, [*([] if scanned else [None]), *body.outputs]
        # Counted from the end, as Scan has one more input at opset 8.
        for index, outer in zip(reversed(range(len(body.inputs))), reversed(loop.inputs), strict=False):
            if outer is not None and is_float(body.inputs[index]):
                again = returned[index : index + 1] if index < states else []
                yield body.inputs[index], [outer, *(value for value in again if value is not None)]


def _is_fractional(value: ir.Value) -> bool:
    dtype = tensor_dtype(value)
    return dtype is None or dtype.is_floating_point()


def reach(
    starts: Iterable[ir.Node],
    neighbours: Callable[[ir.Node], Iterable[ir.Node]],
    admit: Callable[[ir.Node], bool] = lambda node: True,
) -> list[ir.Node]:
    """Returns the starts, then each node that admitted neighbours lead to, in a repeatable order."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        for neighbour in neighbours(node):
            if neighbour not in seen and admit(neighbour):
                seen.add(neighbour)
                found.append(neighbour)
    return found


def nearby(starts: list[ir.Node], neighbours: Callable[[ir.Node], list[ir.Node]], steps: int) -> list[ir.Node]:
    """Returns the nodes within a few steps of the starts, for a walk that must not run down a residual stream."""
    for _ in range(steps):
        starts = list(dict.fromkeys([*starts, *(each for node in starts for each in neighbours(node))]))
    return starts
