"""Exports one of a generator's graphs: one way of calling the model, from tensors by name to tensors by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.exporters.captured import Captured, DynamicAxes, Feeds
from onnx_amp.exporters.provenance import record_classes
from onnx_amp.exporters.quiet import VERBOSE, describe_error, step
from onnx_amp.exporters.torch_export import export_with_dynamo, exporter_name, tidied
from onnx_amp.exporters.torch_flat import FlatModule, tensors_of

Tensors = dict[str, Any]
Forward = Callable[[Any, Tensors], Tensors]
"""A function that takes the model and the graph's inputs, and returns the graph's outputs."""


@dataclass(frozen=True)
class GraphSpec:
    """Says how to trace one graph."""

    forward: Forward
    example: Feeds
    """The inputs to trace on. No dynamic size in them is 0 or 1, which tracing takes for constants."""
    axes: DynamicAxes
    """The dynamic axes of the inputs and the outputs. It may have names that the graph lacks."""


class _SpecModule(FlatModule):
    def __init__(self, model: Any, spec: GraphSpec) -> None:
        super().__init__(model, ((), spec.example))
        self._forward = spec.forward

    def named_outputs(self, tensors: Sequence[Any]) -> Tensors:
        return self._forward(self.inner, self.call(tensors)[1])


def as_tensors(feeds: Feeds) -> Tensors:
    return dict(zip(feeds, tensors_of(feeds), strict=True))


def run_in_pytorch(forward: Forward, model: Any, feeds: Feeds) -> Feeds:
    return {name: tensor.numpy() for name, tensor in forward(model, as_tensors(feeds)).items()}


def trace_graph(name: str, model: Any, spec: GraphSpec, opset: int) -> Captured:
    axes = {name: spec.axes[name] for name in spec.example}
    with step(f"Exporting {name}"):
        try:
            outputs = run_in_pytorch(spec.forward, model, spec.example)
            graph, _ = export_with_dynamo(_SpecModule(model, spec), spec.example, list(outputs), axes, opset)
        except Exception as error:
            raise InputError(
                f"{type(model).__name__} cannot be exported whole: for {name}, the dynamo exporter failed with "
                f"{describe_error(error)} Set {VERBOSE}=1 for the full error."
            ) from error
    record_classes(graph, model)
    traced = tidied(Captured(graph, exporter_name("dynamo"), []))
    _declare_shapes(graph, spec.example | outputs, spec.axes)
    return traced


def _declare_shapes(model: ir.Model, arrays: Feeds, axes: Mapping[str, Mapping[int, str]]) -> None:
    """Sets the shapes of the inputs and outputs. The exporter reorders a sum's terms, and loses some fixed sizes."""
    for value in *model.graph.inputs, *model.graph.outputs:
        name = value.name or ""
        value.shape = ir.Shape(axes[name].get(index, size) for index, size in enumerate(arrays[name].shape))
