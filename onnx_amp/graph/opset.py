"""Moves a model to a newer opset, which BF16 often needs: Conv has it only from opset 22."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress

import onnx
import onnx.version_converter
import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.graph.check import new_faults
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.signatures import is_standard, lookup
from onnx_amp.graph.skeleton import Skeleton
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, all_values, proto_graphs, proto_subgraphs

FIRST_BF16_OPSET = 13
_LAST_WORTHWHILE = 22  # later ones add BF16 to a few rare operators, and are beyond many runtimes
_UNKNOWN = "onnx_amp.unknown"
_SPARE = "onnx_amp.spare."
_VALUES_A_NODE = 16  # more than a node has, with all that upgrading it adds


def opset_for_bf16(op_types: Iterable[str], current: int) -> int:
    """Returns the oldest opset, from `current` on, in which these operators take BF16 if they ever do."""
    floor = max(current, FIRST_BF16_OPSET)

    def takes_bf16(op_type: str, opset: int) -> bool:
        signature = lookup("", op_type, opset)
        return signature is not None and any(ir.DataType.BFLOAT16 in each.dtypes for each in signature.inputs)

    candidates = range(floor, _LAST_WORTHWHILE + 1)
    return max((next((n for n in candidates if takes_bf16(op, n)), floor) for op in op_types), default=floor)


def upgrade(prepared: Prepared, opset: int) -> Prepared:
    """Returns a copy at `opset` that passes ONNX's check. The caller must test that it gives the same answers."""
    source = prepared.model
    bare = source.clone()
    forget_inferred_types(bare)
    # ONNX's converter refuses an operator of its own domain that it does not know, and passes over any other.
    for node in all_nodes(bare.graph):
        node.domain = node.domain or ("" if is_standard(node, source.opset_imports) else _UNKNOWN)
    bare.opset_imports[_UNKNOWN] = 1
    skeleton = Skeleton.of(bare)
    failure = f"The model cannot be moved from opset {source.opset_imports['']} to {opset}"
    try:
        skeleton.proto = _converted(skeleton.proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"{failure}: {str(error).rpartition('failed: ')[2].strip()}") from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    skeleton.proto.ir_version = max(source.ir_version, needed)
    model = skeleton.to_model()
    del model.opset_imports[_UNKNOWN]
    for node in (node for node in all_nodes(model.graph) if node.domain == _UNKNOWN):
        node.domain = ""
    _restore_annotations(source, model)
    upgraded = prepare(model)
    if faults := new_faults(upgraded.faults, prepared.faults):
        raise InputError(f"{failure}: {min(faults)}")
    upgraded.warnings, upgraded.data_files = list(prepared.warnings), prepared.data_files
    return upgraded


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Runs ONNX's converter.

    It numbers the values that it adds graph by graph, so a subgraph's names can repeat an outer one's.

    Spare weights in the outer graph move its numbers past those of its subgraphs.
    """
    with suppress(onnx.version_converter.ConvertError):
        return onnx.version_converter.convert_version(model, opset)
    _add_spares(model.graph, itertools.count())
    converted = onnx.version_converter.convert_version(model, opset)
    for graph in proto_graphs(converted):
        for entries in graph.initializer, graph.value_info:
            for position in reversed(range(len(entries))):
                if entries[position].name.startswith(_SPARE):
                    del entries[position]
    return converted


def _add_spares(graph: onnx.GraphProto, numbers: Iterator[int]) -> int:
    """Returns a number that the graph's new names stay below."""
    spares = max((_add_spares(inner, numbers) for node in graph.node for inner in proto_subgraphs(node)), default=0)
    for number in itertools.islice(numbers, spares):
        graph.initializer.add(name=f"{_SPARE}{number}", data_type=onnx.TensorProto.FLOAT, dims=[0])
    return len(graph.input) + len(graph.initializer) + _VALUES_A_NODE * len(graph.node)


def _restore_annotations(source: ir.Model, model: ir.Model) -> None:
    """Puts back the metadata that ONNX's converter drops, and the outputs' dynamic dimensions that it renames."""
    model.metadata_props.update(source.metadata_props)
    model.graph.metadata_props.update(source.graph.metadata_props)
    for every in all_nodes, all_values:
        originals = {item.name: item for item in every(source.graph)}
        for item in every(model.graph):
            if original := originals.get(item.name):
                item.metadata_props.update(original.metadata_props)
                item.doc_string = original.doc_string
    for output, declared in zip(model.graph.outputs, source.graph.outputs, strict=True):
        output.shape = declared.shape
