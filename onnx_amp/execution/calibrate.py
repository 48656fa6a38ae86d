"""Measures the range of every float tensor inside the graph, so that no activation outlives its readers.

Each tensor is reduced to two numbers, its maximum and its negated minimum, so that every later merge (over
branches, iterations and samples) is a maximum. Each graph gathers its numbers into one vector.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.cost import counted_tensors
from onnx_amp.graph.dtypes import FLOAT, is_float, tensor_dtype
from onnx_amp.graph.ops import RESHAPE_OPS, op_of
from onnx_amp.graph.ranges import Ranges, TensorRange
from onnx_amp.graph.walk import name_of, present_inputs
from onnx_amp.rewrite.editor import Editor
from onnx_amp.runtimes.runner import Arrays

_INT64 = ir.DataType.INT64
_IDLE_OPS = RESHAPE_OPS | {"Constant"}  # exporters write an If of these for a squeeze


class Probes:
    """Adds the probes to a prepared FP32 model, in place, and reads them from its results."""

    def __init__(self, model: ir.Model, *, watched: Collection[str] | None = None, of_shapes: bool = True) -> None:
        """`watched` names the tensors whose ranges are wanted, and by default all are. The shapes are the products'."""
        self._watched = watched
        self._branches: dict[str, str] = {}
        self._editor = Editor(model)
        self._opset = model.opset_imports.setdefault("", 18)
        self._same_values: list[tuple[str, str]] = []
        graph = model.graph
        operands = [value for node in graph if of_shapes for value in counted_tensors(node)]
        self._names, vector = self._probe(graph)
        shapes = {
            name_of(value): self._editor.derive("Shape", [value], "shape", _INT64) for value in dict.fromkeys(operands)
        }
        graph.outputs.extend([vector, *shapes.values()])
        self._vector = name_of(vector)
        self._outputs = {self._vector, *map(name_of, shapes.values())}
        self._shape_outputs = {name: name_of(shape) for name, shape in shapes.items()}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.reset()

    def reset(self) -> None:
        self._maxima: NDArray[Any] = np.full(2 * len(self._names), -np.inf, np.float32)

    def collect(self, results: Arrays) -> None:
        self._maxima = np.fmax(self._maxima, results[self._vector])
        shapes = {name: tuple(results[output].tolist()) for name, output in self._shape_outputs.items()}
        # The largest run stands for all, so that no count depends on the order of the samples.
        self._shapes = max(self._shapes, shapes, key=lambda each: (sum(map(math.prod, each.values())), *each.values()))

    def removed_from(self, results: Arrays) -> Arrays:
        """The model's own results."""
        return {name: result for name, result in results.items() if name not in self._outputs}

    def idle_branches(self) -> list[str]:
        """Describes each branch or loop body that computes something, and that no run has entered."""
        ran = {name for name, high in zip(self._names, self._maxima[::2], strict=True) if high == 0}
        return [words for marker, words in self._branches.items() if marker not in ran]

    def ranges(self) -> Ranges:
        pairs = zip(self._names, self._maxima.reshape(-1, 2).tolist(), strict=True)
        tensors = {name: TensorRange(-depth, high) for name, (high, depth) in pairs if -depth <= high}
        tensors = {name: found for name, found in tensors.items() if name not in self._branches}
        for name, source in self._same_values:
            if source in tensors:
                tensors[name] = tensors[source]
        return Ranges(tensors, self._shapes)

    def _probe(self, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        """The names of the tensors in and below `graph`, and the vector of their numbers."""
        names: list[str] = []
        parts: list[ir.Value] = []

        def watch(value: ir.Value) -> None:
            is_wanted = self._watched is None or value.name in self._watched
            if is_wanted and value.name and tensor_dtype(value) is FLOAT and constant_of(value) is None:
                high = self._editor.derive("ReduceMax", [value], "max", keepdims=0)
                depth = self._editor.derive(
                    "Neg", [self._editor.derive("ReduceMin", [value], "min", keepdims=0)], "neg"
                )
                names.append(value.name)
                parts.extend(self._append(graph, "Reshape", [each, flat]) for each in (high, depth))

        nodes, flat = list(graph), self._constant(graph, np.array([-1]))
        for value in graph.inputs:
            watch(value)
        for node in nodes:
            op, results = op_of(node), list(node.outputs)
            if self._watched is None and op in RESHAPE_OPS and constant_of(node.inputs[0]) is None:
                self._same_values.append((name_of(results[0]), name_of(present_inputs(node)[0])))
                continue
            if op in ("If", "Loop") or (op == "Scan" and self._opset >= 9):
                inner_names, vector = self._probe_branches(node) if op == "If" else self._probe_body(node, graph)
                names += inner_names
                parts.append(vector)
            for value in results:
                watch(value)
        return names, self._append(graph, "Concat", [self._nothing(graph, 0), *parts], axis=0)

    def _probe_branches(self, node: ir.Node) -> tuple[list[str], ir.Value]:
        first, second = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
        first_names, first_vector = self._probe_branch(first, f"the 'then' branch of '{node.name}'")
        second_names, second_vector = self._probe_branch(second, f"the 'else' branch of '{node.name}'")
        padded = {
            first: [first_vector, self._nothing(first, 2 * len(second_names))],
            second: [self._nothing(second, 2 * len(first_names)), second_vector],
        }
        for branch, halves in padded.items():
            branch.outputs.append(self._append(branch, "Concat", halves, axis=0))
        return first_names + second_names, self._editor.add_output(node, "ranges")

    def _probe_branch(self, branch: ir.Graph, words: str) -> tuple[list[str], ir.Value]:
        """A marker stands among its tensors, whose numbers are 0 once the branch has run."""
        computes = any(op_of(node) not in _IDLE_OPS and any(map(is_float, node.outputs)) for node in branch)
        names, vector = self._probe(branch)
        if not computes:
            return names, vector
        self._branches[marker := f"\0{words}"] = words
        zeros = self._constant(branch, np.zeros(2, np.float32))
        return [*names, marker], self._append(branch, "Concat", [vector, zeros], axis=0)

    def _probe_body(self, node: ir.Node, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        body = node.attributes["body"].as_graph()
        names, vector = self._probe_branch(body, f"the body of '{node.name}'")
        if not names:
            return names, self._nothing(graph, 0)
        size = 2 * len(names)
        vector.shape = ir.Shape([size])
        body.outputs.append(vector)  # a scan output: one row for each iteration
        for setting in "scan_output_axes", "scan_output_directions":
            if setting in node.attributes:
                node.attributes.add(ir.AttrInt64s(setting, [*node.attributes[setting].as_ints(), 0]))
        rows = self._append(
            graph,
            "Reshape",
            [self._editor.add_output(node, "ranges"), self._constant(graph, np.array([-1, size]))],
        )
        rows = self._append(graph, "Concat", [rows, self._nothing(graph, 1, size)], axis=0)  # it may never run
        if self._opset < 18:
            return names, self._append(graph, "ReduceMax", [rows], axes=[0], keepdims=0)
        return names, self._append(graph, "ReduceMax", [rows, self._constant(graph, np.array([0]))], keepdims=0)

    def _append(self, graph: ir.Graph, op: str, inputs: list[ir.Value], **settings: Any) -> ir.Value:
        node = self._editor.node(op, inputs, "probe", FLOAT, **settings)
        graph.append(node)
        return node.outputs[0]

    def _constant(self, graph: ir.Graph, array: NDArray[Any]) -> ir.Value:
        return self._editor.initializer(ir.Tensor(array), "probe_constant", graph)

    def _nothing(self, graph: ir.Graph, *shape: int) -> ir.Value:
        return self._constant(graph, np.full(shape, -np.inf, np.float32))
