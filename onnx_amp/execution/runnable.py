"""The part of a graph that runs on the CPU: all that comes before a plugin, or before an operator that gives no tensor.

The reference and each candidate are cut alike, and are compared on the tensors at the cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from onnx_amp.checks import Check
from onnx_amp.errors import InputError
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.signatures import is_standard
from onnx_amp.graph.walk import name_of, nodes_inside
from onnx_amp.runtimes.kernels import has_kernel, reads
from onnx_amp.text import counted, some

_RELABELLING = "ai.onnx.ml.ZipMap"  # It only gives each score its class's name, so a cut before it loses nothing.


@dataclass(frozen=True)
class Cut:
    """The place at which a graph stops running on the CPU."""

    outputs: Sequence[str]
    """The names of the tensors that the part before the cut returns."""
    unjudged: Sequence[Check]
    """A check that says where the verdict stops. There is none if nothing is computed after the cut."""

    @classmethod
    def of(cls, model: ir.Model) -> Self | None:
        """Returns the cut of a prepared graph, or None if the whole graph runs."""
        if not (stops := _unrunnable_nodes(model)):
            return None
        lost, fed = _downstream(model, stops), _downstream(model, [], model.graph.inputs)
        ends = [*model.graph.outputs, *(value for node in lost for value in reads(node) if value and value.producer())]
        outputs = [value for value in ends if value.producer() not in lost and value.producer() in fed]
        plugins = [f"{op_of(node)} ('{node.name}')" for node in stops if op_of(node) != _RELABELLING]
        if not (names := list(dict.fromkeys(name_of(value) for value in outputs if tensor_dtype(value)))):
            raise InputError(
                f"ONNX Runtime cannot run {some(plugins or [_RELABELLING])} on the CPU, and nothing is computed before "
                "it, so no sample can be judged. Convert the model without --data."
            )
        detail = (
            f"ONNX Runtime cannot run {some(plugins)} on the CPU, so the verdict stops there, at {some(names)}. "
            f"{counted(len(lost), 'node')} of {len(model.graph):,} did not run"
        )
        return cls(names, [Check.not_run(f"drift from {stops[0].op_type} on", detail)] if plugins else [])

    def part_before(self, source: ir.Model) -> ir.Model:
        """Returns a copy of the part before the cut. `source` is the graph that was cut, or a conversion of it."""
        model = source.clone()
        lost = _downstream(model, _unrunnable_nodes(model))
        values = {value.name: value for node in model.graph if node not in lost for value in node.outputs}
        if missing := [name for name in self.outputs if name not in values]:
            raise InputError(
                f"The verdict stops at the tensor '{missing[0]}', which the converted model lacks. "
                "Validate a conversion that keeps the tensors' names, as onnx_amp's do."
            )
        model.graph.outputs[:] = [values[name] for name in self.outputs]
        for node in reversed(lost):
            node.resize_inputs(0)
            for inner in nodes_inside(node):
                inner.resize_inputs(0)
        model.graph.remove(lost)
        return model


def runnable(model: ir.Model, like: ir.Model | None = None) -> ir.Model:
    """Returns the part of a graph that runs on the CPU, which is the graph itself if all of it does.

    For a converted graph, `like` is its source, so that the two are cut at the same tensors.
    """
    return cut.part_before(model) if (cut := Cut.of(like or model)) else model


def _unrunnable_nodes(model: ir.Model) -> list[ir.Node]:
    def runs(node: ir.Node) -> bool:
        return op_of(node) != _RELABELLING and (is_standard(node, model.opset_imports) or has_kernel(node, model))

    return [node for node in model.graph if not (runs(node) and all(map(runs, nodes_inside(node))))]


def _downstream(model: ir.Model, nodes: Sequence[ir.Node], values: Sequence[ir.Value] = ()) -> dict[ir.Node, None]:
    """Returns the nodes, and those of the main graph that depend on them or on the values, in order."""
    found, made = dict[ir.Node, None](), set(values)
    for node in model.graph:
        if node in nodes or not made.isdisjoint(reads(node)):
            found[node] = None
            made.update(node.outputs)
    return found
