"""The floating-point dataflow of a prepared model, with the facts about it that several rules share."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

import onnx_ir as ir

from onnx_amp.graph.constants import Extent, constant_of, measure
from onnx_amp.graph.dtypes import FLOAT, is_float
from onnx_amp.graph.ops import CAST_OPS, MAC_OPS, RESHAPE_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import all_nodes, all_values, subgraphs

_CARRIES_A_CONSTANT = RESHAPE_OPS | CAST_OPS | ops("Expand Tile")
_SMALLEST_TABLE = 1024  # elements


class Dataflow:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.nodes = all_nodes(model.graph)
        self.op = {node: op_of(node) for node in self.nodes}
        self.inputs = {node: self._float_inputs(node) for node in self.nodes}
        """The floats whose values a node reads. A control-flow node also reads what its subgraphs return."""
        self.outputs = {node: list(filter(is_float, node.outputs)) for node in self.nodes}
        self.readers: defaultdict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._by_op: defaultdict[str, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            self._by_op[self.op[node]].append(node)
            for value in dict.fromkeys(self.inputs[node]):
                self.readers[value].append(node)

    def _float_inputs(self, node: ir.Node) -> list[ir.Value]:
        op = self.op[node]
        values = () if op in SHAPE_OPS else node.inputs[:1] if op == "CastLike" else node.inputs
        if node.attributes:
            values = (*values, *(value for body in subgraphs(node) for value in body.outputs))
        return [value for value in values if value is not None and is_float(value)]

    def of_type(self, types: Iterable[str]) -> list[ir.Node]:
        return [node for op in sorted(types) for node in self._by_op.get(op, ())]

    def producers(self, node: ir.Node) -> list[ir.Node]:
        return [producer for value in self.inputs[node] if (producer := value.producer())]

    def consumers(self, node: ir.Node) -> list[ir.Node]:
        return [reader for value in self.outputs[node] for reader in self.readers[value]]

    def variables(self, node: ir.Node) -> list[ir.Value]:
        """The float inputs that are not constants."""
        return [value for value in self.inputs[node] if value not in self.constants]

    @cached_property
    def constants(self) -> dict[ir.Value, Extent]:
        """Every FP32 or double constant, also where it has only been reshaped, broadcast or cast since."""
        stored = {value: constant_of(value) for value in all_values(self.model.graph, self.nodes)}
        for node in self.of_type(["ConstantOfShape"]):
            stored[node.outputs[0]] = node.attributes.get_tensor("value", ir.tensor([0.0], FLOAT))
        tensors = {
            value: tensor
            for value, tensor in stored.items()
            if tensor is not None and tensor.dtype in (FLOAT, ir.DataType.DOUBLE)
        }
        extents = dict(zip(tensors, measure(list(tensors.values())), strict=True))
        for node in self.nodes:
            if self.op[node] in _CARRIES_A_CONSTANT and node.inputs[0] in extents and self.outputs[node]:
                extents[node.outputs[0]] = extents[node.inputs[0]]
        return extents

    def is_embedding(self, node: ir.Node) -> bool:
        """A Gather of rows from a large constant table."""
        table = node.inputs[0] if self.op[node] == "Gather" else None
        return table is not None and table in self.constants and self.constants[table].size >= _SMALLEST_TABLE

    @cached_property
    def learned(self) -> set[ir.Value]:
        """Activations: values downstream of a layer. They are of modest size, unlike raw inputs and counts."""
        layers = [
            node for node in self.of_type(MAC_OPS | {"Gather"}) if self.op[node] != "Gather" or self.is_embedding(node)
        ]
        return {value for node in reach(layers, self.consumers) for value in self.outputs[node]}


def reach(
    starts: Iterable[ir.Node],
    neighbours: Callable[[ir.Node], Iterable[ir.Node]],
    admit: Callable[[ir.Node], bool] = lambda node: True,
) -> list[ir.Node]:
    """The starts, then each node that admitted neighbours lead to, in a repeatable order."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        for neighbour in neighbours(node):
            if neighbour not in seen and admit(neighbour):
                seen.add(neighbour)
                found.append(neighbour)
    return found
