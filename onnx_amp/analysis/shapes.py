"""The shape of every tensor, derived from the model's weights and from the fixed sizes of its inputs.

Nothing else that a model declares is certain. The shapes of outputs, of inner tensors and of a subgraph's inputs are
often stale, no runtime checks that two sizes of one name are equal, and ONNX's inference builds on all of these.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from onnx_amp.analysis.node_inference import INFERRED_OPS, inferred_shapes
from onnx_amp.analysis.shape_rules import CONTENT_RULES, LONGEST_CONTENT, NOT_KNOWN, SHAPE_RULES, Content, ShapeRules
from onnx_amp.analysis.sizes import SymbolicShape
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.walk import subgraphs

_INDEX_TYPES = ir.DataType.INT64, ir.DataType.INT32
_DEEPEST_GUESSING = 3  # each loop around a loop multiplies the passes over its body
_Found = Sequence[Content | None]
"""This holds a shape for each of some values, where None is a rank or a size that is not known."""


class ShapeAnalysis(ShapeRules):
    def __init__(self, graph: ir.Graph, op: Mapping[ir.Node, str]) -> None:
        """`op` has every node."""
        super().__init__()
        self._op = op
        self._opset = graph.opset_imports.get("", 1)
        # ONNX Runtime takes any shape for an input that is declared as a scalar.
        declared = [_fixed_sizes(value) or ([] if _has_scalar_default(value) else None) for value in graph.inputs]
        self._record(graph.inputs, declared)
        self._run(graph, 0)

    def of(self, value: ir.Value | None) -> SymbolicShape | None:
        """Returns the certain shape, or else the declared one. That is a guess, which the proof must not use."""
        if (shape := self.certain(value)) is not None or value is None:
            return shape
        if (sizes := _fixed_sizes(value)) is None:
            return None
        return tuple(size or self._symbols.new((value, axis)) for axis, size in enumerate(sizes))

    def _run(self, graph: ir.Graph, depth: int) -> None:
        for node in graph:
            op, found = self._op[node], list[Content | None]()
            if op == "Constant":
                continue
            with suppress(*NOT_KNOWN):
                found += self._results(node, op, depth)
            self._record(node.outputs, found)
            if op in CONTENT_RULES and tensor_dtype(node.outputs[0]) in _INDEX_TYPES:
                with suppress(*NOT_KNOWN):
                    if len(content := CONTENT_RULES[op](self, node)) <= LONGEST_CONTENT:
                        self._contents[node.outputs[0]] = content

    def _results(self, node: ir.Node, op: str, depth: int) -> _Found:
        if op in SHAPE_RULES:
            return SHAPE_RULES[op](self, node)
        if op in INFERRED_OPS:
            return inferred_shapes(node, self._opset, self)
        if op == "Loop":
            return self._loop(node, depth)
        if op == "Scan":
            return self._scan(node, depth)
        for body in subgraphs(node):
            self._run(body, depth)
        if op == "If":
            returned = (map(self.certain, branch.outputs) for branch in subgraphs(node))
            return list(map(_in_common, *returned))
        return []

    def _record(self, values: Sequence[ir.Value], found: _Found) -> None:
        """Replaces what an earlier pass over a loop's body found."""
        for index, value in enumerate(values):
            sizes = found[index] if index < len(found) else None
            self._contents.pop(value, None)
            self._shapes[value] = (
                None if sizes is None else tuple(self._symbols.new() if size is None else size for size in sizes)
            )

    def _loop(self, node: ir.Node, depth: int) -> _Found:
        """Returns the shapes of a Loop's results.

        The body takes a counter and a condition first, which runtimes give as a scalar or as a vector of one.
        """
        body = node.attributes["body"].as_graph()
        counters: _Found = [[] if _fixed_sizes(value) == [] else None for value in body.inputs[:2]]
        states = self._kept_states(body, counters, node.inputs[2:], [], body.outputs[1:], depth)
        return [*states, *(_stacked(self.certain(value), 0) for value in body.outputs[1 + len(states) :])]

    def _scan(self, node: ir.Node, depth: int) -> _Found:
        body, count = node.attributes["body"].as_graph(), node.attributes.get_int("num_scan_inputs", 0)
        if len(node.inputs) != len(body.inputs):  # at opset 8 it has a batch axis
            return []
        input_axes = node.attributes.get_ints("scan_input_axes", [0] * count)
        scanned = zip(map(self.certain, node.inputs[-count:]), input_axes, strict=False)
        rows = [
            [size for n, size in enumerate(shape) if n != axis % len(shape)] if shape else None
            for shape, axis in scanned
        ]
        states = self._kept_states(body, [], node.inputs[:-count], rows, body.outputs, depth)
        returned = body.outputs[len(states) :]
        output_axes = node.attributes.get_ints("scan_output_axes", [0] * len(returned))
        return [*states, *map(_stacked, map(self.certain, returned), output_axes)]

    def _kept_states(
        self,
        body: ir.Graph,
        counters: _Found,
        initial: Sequence[ir.Value | None],
        rows: _Found,
        returned: Sequence[ir.Value],
        depth: int,
    ) -> _Found:
        """Finds by induction the sizes of a loop's states: those that they start with and that the body keeps."""
        states: _Found = [self.certain(value) if depth < _DEEPEST_GUESSING else None for value in initial]
        while True:
            self._record(body.inputs, [*counters, *states, *rows])
            self._run(body, depth + 1)
            kept = [_in_common(state, self.certain(returned[index])) for index, state in enumerate(states)]
            if kept == states:
                return kept
            states = kept


def _fixed_sizes(value: ir.Value) -> list[int | None] | None:
    """Returns what the value declares. Exporters write 0 and negative numbers for dynamic sizes too."""
    if value.shape is None or tensor_dtype(value) is None:
        return None
    sizes = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
    if value.const_value is None:
        return sizes
    default = value.const_value.shape.numpy()
    if len(default) != len(sizes):
        return None
    return [size if size == own else None for size, own in zip(sizes, default, strict=True)]


def _has_scalar_default(value: ir.Value) -> bool:
    return value.const_value is not None and _fixed_sizes(value) == []


def _in_common(first: Content | None, second: Content | None) -> Content | None:
    """Returns what is certain of a tensor that may have either shape."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(size if size == other else None for size, other in zip(first, second, strict=True))


def _stacked(row: SymbolicShape | None, axis: int) -> Content | None:
    """Returns the shape of a loop's results, joined along a new axis. A body's symbols mean nothing outside it."""
    if row is None:
        return None
    sizes = [size if isinstance(size, int) else None for size in row]
    sizes.insert(axis % (len(row) + 1), None)
    return sizes
