"""Cleans up an exported graph without changing its arithmetic, and folds BatchNorm for those who ask."""

import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters.captured import ExpectedRun
from onnx_amp.graph.batchnorms import batchnorms, fold_batchnorms
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.graph.walk import all_values

_OWN_PREFIX = "onnx_amp."


def fold_constants(model: ir.Model) -> None:
    """Folds constants alone. onnxscript's whole optimizer would fold BatchNorm, and take `x + 1e-9` for `x + 0`."""
    optimizer = import_extra("onnxscript.optimizer", "export")
    passes.InlinePass()(model)
    origins = {output.name: _own_metadata(node) for node in model.graph.all_nodes() for output in node.outputs}
    learnt = set(model.graph.initializers)
    transposed = {
        node.outputs[0].name: f"{weight.name}.T"
        for node in model.graph
        if node.op_type == "Transpose" and (weight := node.inputs[0]) and weight.name in learnt
    }
    optimizer.fold_constants_ir(model, onnx_shape_inference=True)
    _restore_origins(model, origins)
    _drop_made_up_biases(model, learnt)
    lift_constants(model)
    for name, weight in list(model.graph.initializers.items()):
        if name in transposed and transposed[name] not in model.graph.initializers:
            weight.name = transposed[name]


def _restore_origins(model: ir.Model, origins: Mapping[str | None, dict[str, str]]) -> None:
    """Gives each node that folding made the metadata of the node that it replaces, or else of its first consumer."""
    for node in reversed(list(model.graph.all_nodes())):
        output = node.outputs[0]
        if output.name in origins:
            node.metadata_props.update(origins[output.name])
        elif users := output.consumers():
            node.metadata_props.update(_own_metadata(users[0]))


def _drop_made_up_biases(model: ir.Model, learnt: set[str]) -> None:
    """Removes the bias of zeros that dynamo gives to each convolution that has none."""
    for node in model.graph:
        bias = node.inputs[2] if node.op_type in ("Conv", "ConvTranspose") and len(node.inputs) > 2 else None
        if bias and bias.name not in learnt and bias.const_value and not bias.const_value.numpy().any():
            node.resize_inputs(2)


def lift_constants(model: ir.Model) -> None:
    """Turns Constant nodes into initializers, and removes what is unused."""
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.NameFixPass(),
    )(model)


def fold_batchnorms_in_fp32(model: ir.Model) -> None:
    """Merges each BatchNormalization into the layer before it."""
    for node in batchnorms(model):
        if any(value and value.dtype in LOW_DTYPES for value in node.inputs):
            raise InputError(f"BatchNorm is folded in FP32, and '{node.name}' is 16-bit. Fold, then convert.")
    fold_batchnorms(model)


def rename_dimensions(model: ir.Model, names: Mapping[str, str]) -> None:
    """Replaces exporters' symbols, within expressions such as "2*s77" too."""

    def readable(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim
        return dim.value and re.sub(r"[\w.]+", lambda word: names.get(word[0], word[0]), dim.value)

    for value in all_values(model.graph):
        if value.shape is not None:
            value.shape = ir.Shape(map(readable, value.shape))


def name_output_axes(model: ir.Model, probes: Sequence[ExpectedRun]) -> None:
    """Names each output's dynamic axis after the input axis whose size it had on every probe."""
    names: dict[tuple[int, ...], str] = {}
    for value in model.graph.inputs:
        for index, dim in enumerate(value.shape or ()):
            sizes = tuple(probe.feeds[value.name or ""].shape[index] for probe in probes)
            if isinstance(dim, ir.SymbolicDim) and dim.value and len(set(sizes)) > 1:
                names.setdefault(sizes, dim.value)
    for position, value in enumerate(model.graph.outputs):
        shapes = [probe.expected[position].shape for probe in probes]
        if value.shape is not None and {len(shape) for shape in shapes} == {len(value.shape)}:
            seen = zip(value.shape, zip(*shapes, strict=True), strict=True)
            value.shape = ir.Shape(dim if isinstance(dim, int) else names.get(sizes, dim) for dim, sizes in seen)


def strip_debug_text(model: ir.Model) -> None:
    """Removes the stack traces and file paths that exporters leave, which would ship with the model."""
    for value in all_values(model.graph):
        value.doc_string = None
        value.metadata_props.clear()
    kept = {node: _own_metadata(node) for node in model.graph.all_nodes()}
    passes.ClearMetadataAndDocStringPass()(model)
    for node, metadata in kept.items():
        node.metadata_props.update(metadata)


def _own_metadata(node: ir.Node) -> dict[str, str]:
    return {key: text for key, text in node.metadata_props.items() if key.startswith(_OWN_PREFIX)}
