"""Carries ONNX's map types, such as that of a ZipMap's result, through onnx_ir, which has none.

In memory such a value has no type, and its metadata holds the declaration.
"""

from copy import deepcopy

import onnx
import onnx_ir as ir

_DECLARATION = "onnx_amp.map_type"


def holds_maps(value: ir.Value) -> bool:
    return _DECLARATION in value.metadata_props


def from_proto(model: onnx.ModelProto) -> ir.Model:
    if any(_is_of_maps(info.type) for info in _declarations(model)):
        model = deepcopy(model)
        for info in (info for info in _declarations(model) if _is_of_maps(info.type)):
            info.metadata_props.add(key=_DECLARATION, value=info.type.SerializeToString().hex())
            info.ClearField("type")
    return ir.from_proto(model)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    restore_map_types(proto := ir.to_proto(model))
    return proto


def restore_map_types(model: onnx.ModelProto) -> None:
    for info in _declarations(model):
        for entry in [entry for entry in info.metadata_props if entry.key == _DECLARATION]:
            info.type.ParseFromString(bytes.fromhex(entry.value))
            info.metadata_props.remove(entry)


def _declarations(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Returns the declarations that may hold a map. Only the operators of ai.onnx.ml take or give maps."""
    has_any = any(opset.domain == "ai.onnx.ml" for opset in model.opset_import)
    return [*model.graph.input, *model.graph.output, *model.graph.value_info] if has_any else []


def _is_of_maps(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")
