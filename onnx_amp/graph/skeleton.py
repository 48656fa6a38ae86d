"""A model without its weights, which is all that the checker, shape inference and opset upgrades need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import onnx
import onnx_ir as ir

from onnx_amp.graph.maps import from_proto, restore_map_types
from onnx_amp.graph.tensors import STREAMED_BYTES, StreamedTensor, streamed
from onnx_amp.graph.walk import subgraphs

PLACEHOLDER = "#weight-"
"""An external location that starts with '#' is one that ONNX's checker does not look for on disk."""


@dataclass
class Skeleton:
    proto: onnx.ModelProto
    weights: dict[str, StreamedTensor] = field(default_factory=dict)
    """These are the large tensors, by the placeholder location that stands for each in `proto`."""

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        skeleton = cls(onnx.ModelProto())
        originals: dict[ir.TensorProtocol, ir.TensorProtocol] = {}

        def take_out(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if tensor.dtype is ir.DataType.STRING:
                return tensor
            placeholder: ir.TensorProtocol
            if tensor.nbytes >= STREAMED_BYTES:
                placeholder = ir.ExternalTensor(
                    skeleton.add(streamed(tensor)),
                    None,
                    None,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=tensor.name or "",
                    doc_string=tensor.doc_string,
                    metadata_props=dict(tensor.metadata_props),
                )
            elif type(tensor) is ir.ExternalTensor:
                placeholder = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
            else:
                return tensor
            originals[placeholder] = tensor
            return placeholder

        _map_tensors(model, take_out)
        try:
            ir.serde.serialize_model_into(skeleton.proto, model)
            restore_map_types(skeleton.proto)
        finally:
            if originals:
                _map_tensors(model, lambda tensor: originals.get(tensor, tensor))
        return skeleton

    def add(self, weight: StreamedTensor) -> str:
        location = f"{PLACEHOLDER}{len(self.weights)}"
        self.weights[location] = weight
        return location

    def to_model(self) -> ir.Model:
        def put_back(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if isinstance(tensor, ir.ExternalTensor):
                return StreamedTensor(self.weights[str(tensor.location)].read, tensor)
            return tensor

        model = from_proto(self.proto)
        if self.weights:
            _map_tensors(model, put_back)
        return model


def point_at(tensor: onnx.TensorProto, **entries: object) -> None:
    """Makes `tensor` refer to external data."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def make_embedded(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for root in model.graph, *(function.graph for function in model.functions.values()):
        _map_tensors_of(root, change)


def _map_tensors_of(graph: ir.Graph, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.const_value = change(value.const_value)
    for node in (node for node in graph if node.attributes):
        for name, attribute in list(node.attributes.items()):
            if attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref():
                tensor = attribute.value  # as_tensor() checks a protocol, which takes longer than all the rest.
                if (changed := change(tensor)) is not tensor:
                    node.attributes[name] = ir.AttrTensor(name, changed, attribute.doc_string)
        for inner in subgraphs(node):
            _map_tensors_of(inner, change)
