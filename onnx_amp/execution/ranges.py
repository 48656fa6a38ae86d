"""Measures the range of every float tensor inside the graph, so that no activation outlives its readers.

Each tensor is reduced to two numbers, its maximum and its negated minimum, so that every later merge (over
branches, iterations and samples) is a maximum. Each graph gathers its numbers into one vector.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.execution.observers import Observer
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT, is_float, tensor_dtype
from onnx_amp.graph.ops import RESHAPE_OPS, op_of
from onnx_amp.graph.ranges import TensorRange
from onnx_amp.graph.walk import name_of, present_inputs
from onnx_amp.rewrite.editor import Editor
from onnx_amp.runtimes.runner import Arrays

_IDLE_OPS = RESHAPE_OPS | {"Constant"}  # Exporters write an If of these for a squeeze.


class RangeObserver(Observer):
    """Measures the least and the greatest value of tensors over all runs, inside subgraphs too."""

    def __init__(self, watched: Collection[str] | None = None) -> None:
        """`watched` names the tensors whose ranges are wanted, and by default all are."""
        self._watched = watched
        self._branches: dict[str, str] = {}
        """The description of each branch or loop body, by the name of its marker."""
        self._same_values: list[tuple[str, str]] = []
        """Pairs of a reshaped tensor and its source. Only the source is measured."""

    def probe(self, model: ir.Model, editor: Editor) -> list[ir.Value]:
        self._editor, self._opset = editor, model.opset_imports.setdefault("", 18)
        self._names, vector = self._probe(model.graph)
        self.reset()
        return [vector]

    def reset(self) -> None:
        self._maxima: NDArray[Any] = np.full(2 * len(self._names), -np.inf, np.float32)

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        self._maxima = np.fmax(self._maxima, *tensors)

    def idle_branches(self) -> list[str]:
        """Describes each branch or loop body that computes something, and that no run has entered."""
        ran = {name for name, high in zip(self._names, self._maxima[::2], strict=True) if high == 0}
        return [words for marker, words in self._branches.items() if marker not in ran]

    def ranges(self) -> dict[str, TensorRange]:
        pairs = zip(self._names, self._maxima.reshape(-1, 2).tolist(), strict=True)
        tensors = {name: TensorRange(-negated_low, high) for name, (high, negated_low) in pairs if -negated_low <= high}
        tensors = {name: found for name, found in tensors.items() if name not in self._branches}
        for name, source in self._same_values:
            if source in tensors:
                tensors[name] = tensors[source]
        return tensors

    def _probe(self, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        """Returns the names of the tensors in and below `graph`, and the vector of their numbers."""
        names: list[str] = []
        parts: list[ir.Value] = []

        def watch(value: ir.Value) -> None:
            is_wanted = self._watched is None or value.name in self._watched
            if is_wanted and value.name and tensor_dtype(value) is FLOAT and constant_of(value) is None:
                high = self._editor.derive("ReduceMax", [value], "max", keepdims=0)
                low = self._editor.derive("ReduceMin", [value], "min", keepdims=0)
                negated_low = self._editor.derive("Neg", [low], "neg")
                names.append(value.name)
                parts.extend(self._append(graph, "Reshape", [each, flat]) for each in (high, negated_low))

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
        return names, self._append(graph, "Concat", [self._no_ranges(graph, 0), *parts], axis=0)

    def _probe_branches(self, node: ir.Node) -> tuple[list[str], ir.Value]:
        """Does `_probe` for an If. Each branch returns the vector for both, with -inf in the other branch's half."""
        first, second = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
        first_names, first_vector = self._probe_branch(first, f"the 'then' branch of '{node.name}'")
        second_names, second_vector = self._probe_branch(second, f"the 'else' branch of '{node.name}'")
        padded = {
            first: [first_vector, self._no_ranges(first, 2 * len(second_names))],
            second: [self._no_ranges(second, 2 * len(first_names)), second_vector],
        }
        for branch, halves in padded.items():
            branch.outputs.append(self._append(branch, "Concat", halves, axis=0))
        return first_names + second_names, self._editor.add_output(node, "ranges")

    def _probe_branch(self, branch: ir.Graph, words: str) -> tuple[list[str], ir.Value]:
        """Does `_probe` for a subgraph, which `words` describe.

        If the subgraph computes something, a marker joins its tensors. The marker's numbers are 0 once the subgraph has
        run.
        """
        computes = any(op_of(node) not in _IDLE_OPS and any(map(is_float, node.outputs)) for node in branch)
        names, vector = self._probe(branch)
        if not computes:
            return names, vector
        self._branches[marker := f"\0{words}"] = words
        zeros = self._constant(branch, np.zeros(2, np.float32))
        return [*names, marker], self._append(branch, "Concat", [vector, zeros], axis=0)

    def _probe_body(self, node: ir.Node, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        """Does `_probe` for a Loop or a Scan, and takes the maximum over its iterations."""
        body = node.attributes["body"].as_graph()
        names, vector = self._probe_branch(body, f"the body of '{node.name}'")
        if not names:
            return names, self._no_ranges(graph, 0)
        size = 2 * len(names)
        vector.shape = ir.Shape([size])
        body.outputs.append(vector)  # A scan output gets a row for each iteration.
        for setting in "scan_output_axes", "scan_output_directions":
            if setting in node.attributes:
                node.attributes.add(ir.AttrInt64s(setting, [*node.attributes[setting].as_ints(), 0]))
        rows = self._append(
            graph,
            "Reshape",
            [self._editor.add_output(node, "ranges"), self._constant(graph, np.array([-1, size]))],
        )
        rows = self._append(graph, "Concat", [rows, self._no_ranges(graph, 1, size)], axis=0)  # The body may never run.
        if self._opset < 18:
            return names, self._append(graph, "ReduceMax", [rows], axes=[0], keepdims=0)
        return names, self._append(graph, "ReduceMax", [rows, self._constant(graph, np.array([0]))], keepdims=0)

    def _append(self, graph: ir.Graph, op: str, inputs: list[ir.Value], **settings: Any) -> ir.Value:
        node = self._editor.node(op, inputs, "probe", FLOAT, **settings)
        graph.append(node)
        return node.outputs[0]

    def _constant(self, graph: ir.Graph, array: NDArray[Any]) -> ir.Value:
        return self._editor.initializer(ir.Tensor(array), "probe_constant", graph)

    def _no_ranges(self, graph: ir.Graph, *shape: int) -> ir.Value:
        """Returns a constant of -inf, which any measured number replaces in a maximum."""
        return self._constant(graph, np.full(shape, -np.inf, np.float32))
